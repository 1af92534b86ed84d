# Mixture component learning (MCL, section 2.1), detection on held-out images, and AP.


use rule sized_stage as learn with:
    """Train the latent SVM of one grid point."""
    input:
        index=get_index_file,
        shards=bind_job(JobContext.get_training_shards),
        tokens=bind_job(JobContext.get_token_shards),
        clusters=rules.cluster.output.clusters,
    output:
        model=RESULTS / MIXTURE_DIR / "model.h5",
    log:
        LOGS / MIXTURE_DIR / "learn.log",
    params:
        call=call_stage(
            "mixtures:train_grid_point",
            settings=lambda job: dict(
                config["learning"],
                c=job.c,
                overlap=job.overlap,
                latent=job.flags.latent,
                mirrored=job.flags.mirrored,
            ),
            fine=lambda job: job.flags.fine,
            **TRAINING_BOXES,
        ),


use rule sized_stage as detect with:
    """Run one mixture on its evaluation split."""
    input:
        index=get_index_file,
        shards=bind_job(JobContext.get_evaluation_shards),
        model=rules.learn.output.model,
    output:
        detections=RESULTS / MIXTURE_DIR / "detections.h5",
        devkit=RESULTS / MIXTURE_DIR / "detections.txt",
    log:
        LOGS / MIXTURE_DIR / "detect.log",
    params:
        call=call_stage("mixtures:detect_split", split=lambda job: job.evaluation_split),


use rule sized_stage as evaluate with:
    """Compute one mixture's precision-recall curve."""
    input:
        index=get_index_file,
        detections=rules.detect.output.detections,
    output:
        curve=RESULTS / MIXTURE_DIR / "curve.h5",
    log:
        LOGS / MIXTURE_DIR / "evaluate.log",
    params:
        call=call_stage("evaluation:evaluate_class", **EVALUATION_BOXES),


use rule stage as tabulate with:
    """Collect the AP of every grid point."""
    input:
        curves=list_point_files("tabulate", "curve.h5"),
        models=list_point_files("tabulate", "model.h5"),
        classified=list_point_files("tabulate", "classified.h5"),
    output:
        table=RESULTS / "ap.csv",
        summary=RESULTS / "summary.txt",
    log:
        LOGS / "tabulate.log",
    params:
        call=call_stage(
            "results:tabulate_results",
            points=targets.POINTS["tabulate"],
            split=lambda job: job.evaluation_split,
            synthetic=PLAN.is_synthetic,
        ),


use rule stage as validation with:
    """Collect the AP on val of the config's `validation` points."""
    input:
        curves=list_point_files("validation", "curve.h5", training_split="train"),
        models=list_point_files("validation", "model.h5", training_split="train"),
        classified=list_point_files("validation", "classified.h5", training_split="train"),
    output:
        table=RESULTS / "validation.csv",
        summary=RESULTS / "validation.txt",
    log:
        LOGS / "validation.log",
    params:
        call=call_stage(
            "results:tabulate_results",
            points=targets.POINTS["validation"],
            split="val",
            synthetic=PLAN.is_synthetic,
        ),
