# Backbone tokens, feature pyramids and their background statistics.

SHARD_IMAGES = dict(
    split=lambda job: job.split,
    shard=lambda job: int(job.shard),
    rerun_key=lambda job: PLAN.manifest["shards"][job.split][job.shard]["digest"],
)


use rule stage as weights with:
    """Download the backbone's weights, once."""
    output:
        done=RESULTS / "weights.done",
    log:
        LOGS / "weights.log",
    localrule: True
    params:
        call=call_stage("features:download_weights"),


WEIGHTS = rules.weights.output.done if PLAN.has_backbone else []


use rule sized_stage as maps with:
    """Store the backbone's patch tokens for one shard of a split."""
    input:
        WEIGHTS,
        index=get_index_file,
    output:
        tokens=RESULTS / "maps" / f"{SHARD}.h5",
    log:
        LOGS / "maps" / f"{SHARD}.log",
    params:
        call=call_stage("features:encode_shard", features=config["features"], **SHARD_IMAGES),


use rule stage as projection with:
    """Fit the projection of tokens to channels, on the boxes of the train split."""
    input:
        index=get_index_file,
        tokens=bind_job(JobContext.get_token_shards, training_split="train"),
    output:
        projection=RESULTS / "projection.h5",
    log:
        LOGS / "projection.log",
    params:
        call=call_stage(
            "features:fit_channel_projection",
            features=config["features"],
            labels=lambda job: PLAN.select_classes(),
            rerun_key=lambda job: PLAN.compute_data_digest(PLAN.select_classes(), ["train"]),
        ),


use rule sized_stage as features with:
    """Store the 8-bit pyramids of one shard of a split."""
    input:
        index=get_index_file,
        tokens=rules.maps.output.tokens if PLAN.has_backbone else [],
        projection=rules.projection.output.projection if PLAN.has_backbone else [],
    output:
        pyramids=RESULTS / "features" / f"{SHARD}.h5",
    log:
        LOGS / "features" / f"{SHARD}.log",
    params:
        call=call_stage(
            "features:compute_shard_pyramids",
            features=config["features"],
            fine=False,
            **SHARD_IMAGES,
        ),


use rule features as fine_features with:
    output:
        pyramids=RESULTS / "features" / "fine" / f"{SHARD}.h5",
    log:
        LOGS / "features" / "fine" / f"{SHARD}.log",
    params:
        call=call_stage(
            "features:compute_shard_pyramids",
            features=config["features"],
            fine=True,
            **SHARD_IMAGES,
        ),


use rule sized_stage as background with:
    """Estimate the mean and covariance of the features, for LDA filters."""
    input:
        index=get_index_file,
        shards=bind_job(JobContext.get_training_shards, training_split="train"),
    output:
        background=RESULTS / "background.h5",
    log:
        LOGS / "background.log",
    params:
        call=call_stage("exemplars:fit_background"),
