# Mixture component identification (MCI): from exemplars to clusters, sections 2.2 and 2.3.


use rule sized_stage as exemplars with:
    """Train the filters of one batch of exemplars."""
    input:
        index=get_index_file,
        shards=bind_job(JobContext.get_training_shards),
        background=rules.background.output.background,
    output:
        filters=RESULTS / BATCH_DIR / "filters.h5",
    log:
        LOGS / BATCH_DIR / "exemplars.log",
    params:
        call=call_stage(
            "exemplars:train_exemplar_batch",
            batch_range=lambda job: job.batch_range,
            basis=lambda job: job.basis,
            mining_images=lambda job: (
                config["exemplars"]["mining_images"] if job.basis == "svm" else 0
            ),
            negatives=config["learning"].get("negatives", "auto"),
            **TRAINING_BOXES,
        ),


use rule sized_stage as responses with:
    """Calibrate one batch of exemplars, and compute their rows of the response matrix E."""
    input:
        index=get_index_file,
        shards=bind_job(JobContext.get_training_shards),
        filters=rules.exemplars.output.filters,
    output:
        responses=RESULTS / BATCH_DIR / "responses.h5",
    log:
        LOGS / BATCH_DIR / "responses.log",
    params:
        call=call_stage(
            "exemplars:compute_batch_responses",
            basis=lambda job: job.basis,
            calibration_images=config["exemplars"]["calibration_images"],
            **TRAINING_BOXES,
        ),


use rule sized_stage as affinity with:
    """Compute a class's affinity matrix under one measure."""
    input:
        responses=bind_job(JobContext.get_response_paths),
    output:
        affinity=RESULTS / MEASURE_DIR / "affinity.h5",
    log:
        LOGS / MEASURE_DIR / "affinity.log",
    wildcard_constraints:
        measure=EXEMPLAR_MEASURE_PATTERN,
    params:
        call=call_stage(
            "clustering:compare_responses",
            measure=lambda job: job.measure_function,
            exemplar_count=lambda job: job.exemplar_count,
            rerun_key=JobContext.compute_measure_version,
        ),


use rule sized_stage as embedding with:
    """Compute a class's affinity matrix from the backbone's embedding of each object."""
    input:
        rules.weights.output.done,
        index=get_index_file,
    output:
        affinity=RESULTS / EMBEDDING_DIR / "affinity.h5",
    log:
        LOGS / EMBEDDING_DIR / "affinity.log",
    params:
        call=call_stage(
            "exemplars:compare_embeddings",
            label=lambda job: job.class_name,
            splits=lambda job: job.fit_splits,
            rerun_key=lambda job: PLAN.compute_data_digest([job.class_name], job.fit_splits),
        ),


use rule sized_stage as spectrum with:
    """Compute the first eigenvectors of the affinity matrix's Laplacian."""
    input:
        affinity=RESULTS / MEASURE_DIR / "affinity.h5",
    output:
        spectrum=RESULTS / MEASURE_DIR / "spectrum.h5",
    log:
        LOGS / MEASURE_DIR / "spectrum.log",
    params:
        call=call_stage("clustering:decompose_affinity"),


use rule sized_stage as cluster with:
    """Assign each object to a component."""
    input:
        index=get_index_file,
        spectrum=bind_job(JobContext.get_spectrum_path),
    output:
        clusters=RESULTS / CLUSTERS_DIR / "clusters.h5",
    log:
        LOGS / CLUSTERS_DIR / "cluster.log",
    params:
        call=call_stage(
            "clustering:assign_components", components=lambda job: job.components, **TRAINING_BOXES
        ),
