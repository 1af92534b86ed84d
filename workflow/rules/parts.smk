# The part rescorer: multi-scale parts and the structure kernel. See docs/parts.md.


use rule sized_stage as propose with:
    """Store a mixture's proposals on one split."""
    input:
        index=get_index_file,
        shards=bind_job(JobContext.get_evaluation_shards),
        model=RESULTS / MIXTURE_DIR / "model.h5",
    output:
        proposals=RESULTS / MIXTURE_DIR / "proposals" / "{split}.h5",
    log:
        LOGS / MIXTURE_DIR / "propose" / "{split}.log",
    params:
        call=call_stage("parts:propose_split", split=lambda job: job.split),


use rule sized_stage as parts with:
    """Train each component's linear part model, and place the parts of the training proposals."""
    input:
        index=get_index_file,
        root_model=RESULTS / MIXTURE_DIR / "model.h5",
        proposals=lambda wildcards: expand(
            rules.propose.output.proposals, split=FIT_SPLITS[wildcards.training_split], **wildcards
        ),
    output:
        model=RESULTS / PARTS_DIR / "model.h5",
        objects=RESULTS / PARTS_DIR / "objects.h5",
    log:
        LOGS / PARTS_DIR / "parts.log",
    params:
        call=call_stage(
            "parts:add_part_models",
            settings=lambda job: dict(
                config["part_models"], count=job.parts, multiscale=job.scales == "multiscale"
            ),
            **TRAINING_BOXES,
        ),


use rule sized_stage as structure_kernel with:
    """Fit a structure kernel to each component that has enough objects."""
    input:
        objects=rules.parts.output.objects,
    output:
        kernels=RESULTS / KERNEL_DIR / "equal" / "kernels.h5",
    log:
        LOGS / KERNEL_DIR / "structure_kernel.log",
    params:
        call=call_stage(
            "kernels:fit_structure_kernels",
            part_count=lambda job: job.parts,
            settings=lambda job: dict(config["structure_kernel"], base=job.kernel),
        ),


use rule sized_stage as part_weights with:
    """Learn the initial weight of each part in the kernel."""
    input:
        objects=rules.parts.output.objects,
        kernels=rules.structure_kernel.output.kernels,
    output:
        weighted=RESULTS / KERNEL_DIR / "weighted" / "kernels.h5",
    log:
        LOGS / KERNEL_DIR / "part_weights.log",
    params:
        call=call_stage("kernels:weight_kernel_parts", seed=lambda job: job.seed),


use rule sized_stage as kernel_svm with:
    """Train each component's kernel latent SVM."""
    input:
        linear_model=rules.parts.output.model,
        objects=rules.parts.output.objects,
        kernels=RESULTS / KERNEL_DIR / "{weighting}" / "kernels.h5",
    output:
        model=RESULTS / KERNEL_DIR / "{weighting}" / "model.h5",
    log:
        LOGS / KERNEL_DIR / "{weighting}" / "kernel_svm.log",
    params:
        call=call_stage(
            "kernels:extend_with_kernel_svms",
            seed=lambda job: job.seed,
            settings=lambda job: dict(config["kernel_svm"], weighted=job.weighting == "weighted"),
        ),


use rule sized_stage as windows with:
    """Sample the object and background windows on which rescorers are scored as classifiers."""
    input:
        index=get_index_file,
        shards=bind_job(JobContext.get_evaluation_shards),
        model=RESULTS / MIXTURE_DIR / "model.h5",
    output:
        windows=RESULTS / MIXTURE_DIR / "windows.h5",
    log:
        LOGS / MIXTURE_DIR / "windows.log",
    params:
        call=call_stage("parts:sample_split_windows", seed=lambda job: job.seed, **EVALUATION_BOXES),


use rule sized_stage as rescore with:
    """Run one part rescorer on its evaluation split."""
    input:
        index=get_index_file,
        model=RESULTS / RESCORER_DIR / "model.h5",
        proposals=lambda wildcards: rules.propose.output.proposals.format(
            split=EVALUATION_SPLIT[wildcards.training_split], **wildcards
        ),
        windows=rules.windows.output.windows,
    output:
        detections=RESULTS / RESCORER_DIR / "detections.h5",
        devkit=RESULTS / RESCORER_DIR / "detections.txt",
        classified=RESULTS / RESCORER_DIR / "classified.h5",
    log:
        LOGS / RESCORER_DIR / "rescore.log",
    params:
        call=call_stage("parts:rescore_split", split=lambda job: job.evaluation_split),


use rule evaluate as evaluate_rescored with:
    input:
        index=get_index_file,
        detections=rules.rescore.output.detections,
    output:
        curve=RESULTS / RESCORER_DIR / "curve.h5",
    log:
        LOGS / RESCORER_DIR / "evaluate.log",
