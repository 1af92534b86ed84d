# The figures, table and claims: see docs/figures.md, and docs/parts.md for the part rescorer's.

list_shown_files = partial(list_class_files, targets.get_shown_classes)
list_spectra = partial(
    list_class_files, targets.get_spectrum_classes, rules.spectrum.output.spectrum
)

OBJECT_FIGURE = dict(
    labels=targets.get_shown_classes, splits=lambda job: job.fit_splits, synthetic=PLAN.is_synthetic
)
AP_FIGURE = dict(split=lambda job: job.evaluation_split, synthetic=PLAN.is_synthetic)


use rule stage as precision_recall with:
    """Plot the curves of all grid points of one class."""
    input:
        curves=list_point_files("precision_recall", "curve.h5"),
    output:
        **declare_figure("precision_recall/{label}", "precision_recall", "Precision and recall"),
    log:
        LOGS / "figures" / "precision_recall" / "{label}.log",
    params:
        call=call_stage(
            "figures:draw_precision_recall", points=targets.POINTS["precision_recall"], **AP_FIGURE
        ),


use rule stage as figure1 with:
    """Objects at their spectral projection, coloured by cluster."""
    input:
        index=get_index_file,
        affinities=list_shown_files(rules.affinity.output.affinity, measure="mmi"),
        spectra=list_shown_files(rules.spectrum.output.spectrum, measure="mmi"),
        clusters=list_shown_files(rules.cluster.output.clusters, **targets.SHOWN_CLUSTERING),
    output:
        **declare_figure("figure1"),
    log:
        LOGS / "figures" / "figure1.log",
    params:
        call=call_stage("figures:draw_figure1", **OBJECT_FIGURE),


use rule stage as figure2 with:
    """One object's nearest neighbours under each measure."""
    input:
        index=get_index_file,
        hog=list_shown_files(rules.affinity.output.affinity, measure="hog"),
        e=list_shown_files(rules.affinity.output.affinity, measure="e"),
        mi=list_shown_files(rules.affinity.output.affinity, measure="mi"),
        mmi=list_shown_files(rules.affinity.output.affinity, measure="mmi"),
    output:
        **declare_figure("figure2"),
    log:
        LOGS / "figures" / "figure2.log",
    params:
        call=call_stage("figures:draw_figure2", **OBJECT_FIGURE),


use rule stage as figure3 with:
    """One object against HOG bases and exemplar bases."""
    input:
        index=get_index_file,
        hog=list_shown_files(rules.responses.output.responses, basis="hog", batch=0),
        trained=list_shown_files(
            rules.responses.output.responses, basis=config["exemplars"]["method"], batch=0
        ),
    output:
        **declare_figure("figure3"),
    log:
        LOGS / "figures" / "figure3.log",
    params:
        call=call_stage(
            "figures:draw_figure3", basis=config["exemplars"]["method"], **OBJECT_FIGURE
        ),


use rule stage as figure4 with:
    """The tightest clusters, beside their filters."""
    input:
        index=get_index_file,
        affinities=list_shown_files(rules.affinity.output.affinity, measure="mmi"),
        clusters=list_shown_files(rules.cluster.output.clusters, **targets.SHOWN_CLUSTERING),
        models=list_point_files("figure4", "model.h5"),
    output:
        **declare_figure("figure4"),
    log:
        LOGS / "figures" / "figure4.log",
    params:
        call=call_stage("figures:draw_figure4", **OBJECT_FIGURE),


use rule stage as figure5 with:
    """The mean eigenvalues of the Laplacian."""
    input:
        e=list_spectra(measure="e"),
        mmi=list_spectra(measure="mmi"),
    output:
        **declare_figure("figure5"),
    log:
        LOGS / "figures" / "figure5.log",
    params:
        call=call_stage(
            "figures:draw_figure5",
            labels=targets.get_spectrum_classes,
            synthetic=PLAN.is_synthetic,
        ),


use rule stage as figure6 with:
    """Mean AP against the number of components, and against model size."""
    input:
        curves=list_point_files("figure6", "curve.h5"),
        models=list_point_files("figure6", "model.h5"),
    output:
        **declare_figure("figure6"),
    log:
        LOGS / "figures" / "figure6.log",
    params:
        call=call_stage("figures:draw_figure6", points=targets.POINTS["figure6"], **AP_FIGURE),


use rule stage as figure7 with:
    """AP, and gain over aspect ratio, against the variation within a class."""
    input:
        curves=list_point_files("figure7", "curve.h5"),
    output:
        **declare_figure("figure7"),
    log:
        LOGS / "figures" / "figure7.log",
    params:
        call=call_stage("figures:draw_figure7", points=targets.POINTS["figure7"], **AP_FIGURE),


use rule stage as table1 with:
    """AP by class, beside the published rows."""
    input:
        curves=list_point_files("table1", "curve.h5"),
    output:
        **declare_figure("table1"),
    log:
        LOGS / "figures" / "table1.log",
    params:
        call=call_stage(
            "figures:draw_table1",
            points=targets.POINTS["table1"],
            published=lambda job: config["figures"]["published"]
            and job.evaluation_split == "test"
            and not PLAN.is_synthetic,
            **AP_FIGURE,
        ),


use rule stage as claims with:
    """Test the paper's claims, with a bootstrap over held-out images and seeds."""
    input:
        index=get_index_file,
        curves=list_point_files("claims", "curve.h5"),
    output:
        **declare_figure("claims", category="The paper's claims", kinds=["csv"]),
    log:
        LOGS / "figures" / "claims.log",
    params:
        call=call_stage(
            "figures:write_claims",
            points=targets.POINTS["claims"],
            seed=config["seed"],
            **AP_FIGURE,
        ),


rule paper:
    """Figures 1 to 7 and table 1."""
    input:
        [FIGURES / f"{name}.png" for name in targets.PAPER_FIGURES],


use rule stage as experiment with:
    """Detection AP and window classification AP, for the points of one experiment."""
    input:
        curves=list_point_files("experiment", "curve.h5"),
        models=list_point_files("experiment", "model.h5"),
        classified=list_point_files("experiment", "classified.h5"),
    output:
        **declare_figure("experiments/{experiment}", "experiment", "The part rescorer"),
    log:
        LOGS / "figures" / "experiments" / "{experiment}.log",
    params:
        call=call_stage("figures:draw_experiment", points=targets.POINTS["experiment"], **AP_FIGURE),


for experiment_name in config["experiments"]:

    rule:
        name:
            experiment_name
        input:
            rules.experiment.output.png.format(experiment=experiment_name),


use rule stage as part_models with:
    """Part models, and their parts as placed on held-out objects."""
    input:
        index=get_index_file,
        models=list_point_files("part_models", "model.h5"),
        curves=list_point_files("part_models", "curve.h5"),
    output:
        **declare_figure("part_models", category="The part rescorer"),
    log:
        LOGS / "figures" / "part_models.log",
    params:
        call=call_stage("figures:draw_part_models", **AP_FIGURE),
