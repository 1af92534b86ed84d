# One detector for all classes, through the functions that `mixdet train` calls.

DETECTOR_CONFIG = PLAN.get_training_config("seed", "components", "parts", "kernel")
DETECTOR_DATA = dict(
    labels=lambda job: PLAN.detector_classes,
    rerun_key=lambda job: PLAN.compute_data_digest(PLAN.detector_classes, ["train", "val"]),
)


use rule sized_stage as materials with:
    """Compute the tiles, mosaics and features that all classes share."""
    input:
        WEIGHTS,
        index=get_index_file,
    output:
        cache=directory(RESULTS / "detector" / "materials"),
    log:
        LOGS / "detector" / "materials.log",
    params:
        call=call_stage(
            "detector:fill_feature_cache", config=PLAN.get_training_config("seed"), **DETECTOR_DATA
        ),


use rule sized_stage as one_class with:
    """Train one HOG class on the train split, then refit it with val."""
    input:
        index=get_index_file,
        cache=rules.materials.output.cache,
    output:
        model=RESULTS / "detector" / "{label}.h5",
    log:
        LOGS / "detector" / "classes" / "{label}.log",
    params:
        call=call_stage(
            "detector:train_detector_class",
            config=DETECTOR_CONFIG,
            label=lambda job: job.class_name,
            **DETECTOR_DATA,
        ),


use rule sized_stage as detector with:
    """Train the box head or box refinement, calibrate on val, and write one model file."""
    input:
        index=get_index_file,
        cache=rules.materials.output.cache,
        models=list_class_files(
            lambda job: [] if PLAN.has_backbone else PLAN.detector_classes,
            rules.one_class.output.model,
        ),
    output:
        model=RESULTS / "detector.h5",
        detections=RESULTS / "detector" / "val" / "detections.h5",
    log:
        LOGS / "detector.log",
    params:
        call=call_stage(
            "detector:merge_class_models",
            config=DETECTOR_CONFIG,
            class_names=lambda job: PLAN.manifest["class_names"],
            **DETECTOR_DATA,
        ),


use rule stage as report with:
    """Show the detector's components and its errors on val, as one HTML page."""
    input:
        index=get_index_file,
        model=rules.detector.output.model,
        detections=rules.detector.output.detections,
    output:
        html=RESULTS / "detector.html",
    log:
        LOGS / "report.log",
    params:
        call=call_stage(
            "detector:write_detector_report",
            config=DETECTOR_CONFIG,
            skipped=lambda job: PLAN.detector_skipped,
            **DETECTOR_DATA,
        ),
