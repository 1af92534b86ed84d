# The base rules. Every other rule adds its files, its log and its `call`.


rule stage:
    """Run a function of mixdet.experiments.stages."""
    log:
        LOGS / "stage.log",
    priority: get_priority
    conda:
        "../../envs/mixdet.yaml"
    params:
        files=serialize_files,
    shell:
        STAGE_COMMAND


use rule stage as sized_stage with:
    """A stage whose memory and time requests follow from the size of its job."""
    resources:
        mem_mb=bind_resource(request_memory_mb),
        runtime=bind_resource(request_minutes),
