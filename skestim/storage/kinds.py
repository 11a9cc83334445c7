"""The schema of the stored format: every kind of record, and its fields.

A row has the name of the kind, the class that holds it today, and the attributes that are its
fields. Only the names of kinds and fields are in a file. A field is named as its attribute, without
the underscores around it; after renaming an attribute, write ``field=attribute``. A class also has
the fields of its bases, and an estimator has its arguments.

Classes are named by path, since they all lie above this package. Each is imported when needed.
"""

KINDS = [
    # Estimators.
    ("estimator", "core.params.Parametrised", "n_features_in_ feature_names_in_"),
    ("Estimator", "core.estimator.Estimator", "_state"),
    ("SKCompat", "compat.skcompat.SKCompat", "_fitted"),
    ("flat_estimator", "compat.flat.Flat", ""),
    ("TorchClassifier", "compat.flat.TorchClassifier", ""),
    ("TorchRegressor", "compat.flat.TorchRegressor", ""),
    ("TorchTransformer", "compat.transformer.TorchTransformer", "_sklearn_output_config"),
    ("search", "search.searches.Batched", "stacks_"),
    ("BatchedGridSearchCV", "search.searches.BatchedGridSearchCV", ""),
    ("BatchedRandomizedSearchCV", "search.searches.BatchedRandomizedSearchCV", ""),
    # What a fit leaves behind.
    (
        "fit",
        "compat.fit.Fitted",
        "core inputs encode split_seed batch_size calibration summary",
    ),
    ("table_summary", "analysis.background.Summary", "slices centres shares factors n_rows weight"),
    (
        "training",
        "core.state.TrainedState",
        "model progress built_from hooks warm_start_report checkpoint_dir step_report",
    ),
    ("network", "model.model.Model", "module head schema input_dtypes"),
    (
        "progress",
        "core.progress.Progress",
        "seed step epoch open_epoch history mean_weights optimizer schedule loss_scale averaging "
        "best call best_epoch",
    ),
    (
        "calibration",
        "analysis.calibration.Calibration",
        "bands class_scores reads_features digest",
    ),
    ("calibration.band", "analysis.conformal.Band", "noise scores is_nonnegative"),
    ("calibration.noise", "analysis.conformal.Noise", "columns low high heights offset"),
    ("calibration.scores", "analysis.conformal.Scores", "values shares n_rows"),
    # What is known of X.
    ("input", "tables.inputs.Input", "layout encoder"),
    ("input.texts", "tables.inputs.TextInput", "ngrams"),
    ("layout", "tables.layout.Layout", "shape columns keyword"),
    (
        "features",
        "inputs.schema.Schema",
        "shape integer n_ids sparse columns knots labels_per_step dtype magnitudes ids keyword",
    ),
    ("features.ids", "inputs.schema.Ids", "start width counts is_ordered"),
    (
        "TableEncoder",
        "tables.encoder.TableEncoder",
        "n_features_in_ feature_names_in_ _layout _columns _flagged _varying _scaling "
        "_missing_shares _repeated",
    ),
    ("column.ignored", "tables.columns.Ignored", "reason"),
    ("column.number", "tables.columns.Number", "decimal_mark from_text lenient unit"),
    ("column.date", "tables.columns.Date", "dayfirst zone lenient yearfirst"),
    (
        "column.category",
        "tables.columns.Category",
        "levels n_rare exact rare_share missing_share",
    ),
    ("column.open_ended", "tables.open_ended.OpenEnded", "category n_hot counts grams"),
    ("grams", "tables.open_ended.Grams", "grams word_counts idf loadings centre n_slots"),
    ("scaling", "tables.blocks.Scaling", "centre scale knots"),
    ("ngrams", "tables.texts.NgramEncoder", "words characters"),
    ("ngrams.vocabulary", "tables.texts.Vocabulary", "hashes idf"),
    ("TokenEncoder", "tables.tokens.TokenEncoder", "vocabulary_ n_tokens_"),
    (
        "spark.columns",
        "spark.columns.Columns",
        "features labels weight lengths families labels_as_matrix",
    ),
    # Heads.
    ("heads.Head", "heads.base.Head", ""),
    (
        "heads.SingleHead",
        "heads.single.SingleHead",
        "key_ label_name_ label_shape_ label_columns_ declared_shape_ per_step_ predicts_labels_ "
        "learnt_loss=loss_",
    ),
    (
        "heads.Classification",
        "heads.classification.Classification",
        "classes_ class_weight_ padding_ class_axis_",
    ),
    ("heads.Multilabel", "heads.multilabel.Multilabel", "classes_ label_dtype_"),
    (
        "heads.numeric",
        "heads.regression.Numeric",
        "offset_ scale_ constant_targets_ _scale_is_auto",
    ),
    ("heads.Regression", "heads.regression.Regression", ""),
    ("heads.log_link", "heads.log_link.LogLink", "log_factor_ largest_"),
    ("heads.Poisson", "heads.log_link.Poisson", ""),
    ("heads.Gamma", "heads.log_link.Gamma", ""),
    ("heads.Tweedie", "heads.log_link.Tweedie", ""),
    ("heads.Quantile", "heads.regression.Quantile", "levels_"),
    ("heads.Unlabelled", "heads.unlabelled.Unlabelled", "n_embedded_"),
    ("heads.Multi", "heads.multi.Multi", "loss_weights_"),
    # Modules. Their weights and submodules are the fields of any torch module.
    ("nn.MLP", "nn.mlp.MLP", ""),
    (
        "nn.TabularNet",
        "tabular.network.TabularNet",
        "n_members n_outputs dropout _id_groups embedding ids trend",
    ),
    ("nn.FirstTabularNet", "storage.first_network.FirstTabularNet", ""),
    ("nn.MonotoneNet", "tabular.monotone.MonotoneNet", "signs _sizes ramps"),
    ("nn.SparseNet", "tabular.sparse.SparseNet", "n_members n_outputs dropout"),
    ("nn.TextCNN", "nn.sequences.TextCNN", "filter_widths"),
    ("nn.Recurrent", "nn.sequences.Recurrent", "per_step"),
    ("nn.ImageCNN", "nn.image.ImageCNN", ""),
    ("layer.outputs", "layers.Outputs", "n_outputs"),
    ("layer.sparse_linear", "layers.SparseLinear", "sparse"),
    ("layer.column_table", "tabular.sparse.ColumnTable", "sparse"),
    ("layer.token_embedding", "layers.TokenEmbedding", "word_dropout"),
    ("layer.ensemble_linear", "tabular.members.MemberLinear", ""),
    ("layer.piecewise_linear", "tabular.members.PiecewiseLinear", "gain"),
    ("layer.id_embedding", "tabular.members.IdEmbedding", ""),
    ("layer.trend", "tabular.trend.Trend", ""),
    ("layer.monotone_trend", "tabular.monotone.MonotoneTrend", ""),
    ("layer.positive_linear", "tabular.monotone.PositiveLinear", ""),
    ("layer.rising_ramps", "tabular.monotone.RisingRamps", ""),
    # Metrics.
    (
        "metrics.Metric",
        "metrics.base.Metric",
        "name greater_is_better response_method keep_on_cpu _state",
    ),
    ("metric.accuracy", "metrics.labels.Accuracy", ""),
    ("metric.balanced_accuracy", "metrics.labels.BalancedAccuracy", "adjusted"),
    ("metric.class_ratio", "metrics.labels.ClassRatio", "average labels pos_label zero_division"),
    ("metric.precision", "metrics.labels.Precision", ""),
    ("metric.recall", "metrics.labels.Recall", ""),
    ("metric.f1", "metrics.labels.F1", ""),
    ("metric.confusion_matrix", "metrics.labels.ConfusionMatrix", "labels normalize"),
    ("metric.by_true_class", "metrics.probabilities.ByTrueClass", "labels"),
    ("metric.log_loss", "metrics.probabilities.LogLoss", ""),
    ("metric.brier", "metrics.probabilities.Brier", ""),
    ("metric.top_k_accuracy", "metrics.probabilities.TopKAccuracy", "k"),
    ("metric.binary_accuracy", "metrics.probabilities.BinaryAccuracy", "threshold"),
    ("metric.perplexity", "metrics.probabilities.Perplexity", "ignore_label"),
    ("metric.by_target", "metrics.regression.ByTarget", "multioutput"),
    ("metric.rmse", "metrics.regression.RMSE", ""),
    ("metric.mse", "metrics.regression.MSE", ""),
    ("metric.rmsle", "metrics.regression.RMSLE", ""),
    ("metric.mae", "metrics.regression.MAE", ""),
    ("metric.mape", "metrics.regression.MAPE", ""),
    ("metric.pinball", "metrics.regression.Pinball", "alpha"),
    ("metric.r2", "metrics.regression.R2", ""),
    ("metric.tweedie_deviance", "metrics.regression.TweedieDeviance", "power"),
    ("metric.poisson_deviance", "metrics.regression.PoissonDeviance", ""),
    ("metric.gamma_deviance", "metrics.regression.GammaDeviance", ""),
    ("metric.d2_tweedie", "metrics.regression.D2Tweedie", ""),
    ("metric.of_all_rows", "metrics.all_rows.OfAllRows", ""),
    ("metric.ranking", "metrics.all_rows.Ranking", "average labels pos_label"),
    ("metric.roc_auc", "metrics.all_rows.RocAuc", ""),
    ("metric.average_precision", "metrics.all_rows.AveragePrecision", ""),
    ("metric.custom", "metrics.adapters.Custom", "fn"),
    ("metric.scorer", "metrics.adapters.SklearnScorer", "scorer"),
    ("metric.torchmetrics", "metrics.adapters.TorchMetric", "_template"),
    # What metrics remember of the rows that they have seen.
    ("summary", "metrics.states.State", ""),
    ("summary.mean", "metrics.states.Mean", "weight value"),
    ("summary.root_mean_square", "metrics.states.RootMeanSquare", ""),
    ("summary.spread", "metrics.states.Spread", "pivot offset deviation"),
    ("summary.pair", "metrics.states.Pair", "first second"),
    ("summary.sums", "metrics.states.Sums", "sums"),
    ("summary.sums_by_key", "metrics.states.SumsByKey", "keys sums"),
    ("summary.rows", "metrics.states.Rows", "blocks"),
    ("summary.torchmetrics", "metrics.adapters._TorchMetricState", "metric"),
    ("coded_labels", "metrics.values.Coded", "codes labels are_columns"),
    # The rest of the public API, which an argument may hold.
    (
        "Recipe",
        "recipe.Recipe",
        "lr constant_lr weight_decay without_decay betas eps update_rules clip_norm warmup "
        "averaged_share max_batch_size epochs min_steps max_steps max_epochs patience "
        "validation_fraction rows_to_validate class_rows_to_validate encode takes_ids "
        "takes_texts",
    ),
    ("recipe.tabular", "tabular.recipe.TabularRecipe", "rows_to_trust"),
    ("recipe.sparse", "tabular.sparse.SparseRecipe", ""),
    ("recipe.text", "nn.sequences.TextRecipe", ""),
    ("optim.Muon", "tabular.muon.Muon", ""),
    ("TrainingData", "recipe.TrainingData", ""),
    ("Inputs", "inputs.containers.Inputs", "_data"),
    ("LazyDataset", "inputs.containers.LazyDataset", "dataset indices"),
    ("hooks.Hook", "hooks.protocol.Hook", ""),
    (
        "hooks.OptunaPruning",
        "integrations.optuna.OptunaPruning",
        "trial monitor _reporter _has_lost_trial",
    ),
    ("hooks.Run", "hooks.protocol.Run", ""),
    ("hooks.TensorBoard", "integrations.tensorboard.TensorBoard", "log_dir run_dir_ _writer"),
    ("plot.HistoryDisplay", "plot.HistoryDisplay", "history best_epoch"),
    ("plot.ImportanceDisplay", "plot.ImportanceDisplay", "importances feature_names"),
    (
        "plot.ExplanationDisplay",
        "plot.ExplanationDisplay",
        "contributions baseline feature_names feature_values output_name",
    ),
    ("plot.IntervalDisplay", "plot.IntervalDisplay", "intervals y_pred y_true x coverage"),
    ("plot.SearchDisplay", "plot.SearchDisplay", "cv_results score_name"),
    ("array_input_fn", "inputs.arrays.array_input_fn", ""),
    ("parquet_input_fn", "inputs.parquet.parquet_input_fn", ""),
    ("load", "storage.model_file.load", ""),
    ("search_space", "tabular.space.search_space", ""),
    ("metrics.get", "metrics.registry.get", ""),
    ("metrics.names", "metrics.registry.names", ""),
    ("metrics.custom", "metrics.adapters.custom", ""),
]

MODULE_FIELDS = "_parameters _buffers _modules training _non_persistent_buffers_set"
RETIRED_FIELDS = {"is_plain"}  # Earlier releases have stored these, and no class has them now.
