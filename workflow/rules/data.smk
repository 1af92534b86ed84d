# The dataset: generated or downloaded if necessary, then indexed.


use rule stage as scenes with:
    """Generate the demo's synthetic scenes."""
    output:
        directory=directory(RESULTS / "scenes"),
    log:
        LOGS / "scenes.log",
    params:
        call=call_stage("data:generate_scenes", **config["data"].get("synthetic", {})),


use rule stage as download with:
    """Fetch the archives, unless `data.path` has a copy. It is no output, so is never deleted."""
    output:
        done=RESULTS / "download.done",
    log:
        LOGS / "download.log",
    # A cluster's nodes often have no internet access.
    localrule: True
    params:
        call=call_stage(
            "data:download_dataset",
            archives=config["data"].get("archives"),
            directory=str(PLAN.data_path),
        ),


use rule stage as index with:
    """Read and validate every annotation and image."""
    input:
        rules.scenes.output if PLAN.is_synthetic else [],
        rules.download.output if "archives" in config["data"] else [],
    output:
        index=RESULTS / "index.h5",
        manifest=PLAN.manifest_path,
    log:
        LOGS / "index.log",
    params:
        call=call_stage(
            "data:index_dataset",
            path=str(PLAN.data_path.absolute()),
            skip_broken=config["data"].get("skip_broken", False),
            features=config["features"],
            source_digest=lambda job: PLAN.compute_source_digest(),
        ),


checkpoint indexed:
    """Plan the other jobs once the index is written. It is not requested if that is current."""
    input:
        PLAN.manifest_path,
    output:
        touch(RESULTS / "index.done"),
    localrule: True
