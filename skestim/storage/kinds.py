"""The schema of the stored format: every kind of record, and its fields.

A row has the name of the kind, the class that holds it today, and the attributes that are its
fields. Only the names of kinds and fields are in a file. A field is named as its attribute, without
the underscores around it; after renaming an attribute, write ``field=attribute``. A class also has
the fields of its bases, and an estimator has its arguments.

Classes are named by path, since they all lie above this package. Each is imported when needed.
"""

KINDS = [
    # Estimators.
    ("estimator", "params.Parametrised", "n_features_in_ feature_names_in_"),
    ("Estimator", "estimator.Estimator", "_state"),
    ("SKCompat", "compat.skcompat.SKCompat", "_fitted"),
    ("flat_estimator", "compat.flat.Flat", ""),
    ("TorchClassifier", "compat.flat.TorchClassifier", ""),
    ("TorchRegressor", "compat.flat.TorchRegressor", ""),
    ("search", "search.searches.Batched", "stacks_"),
    ("BatchedGridSearchCV", "search.searches.BatchedGridSearchCV", ""),
    ("BatchedRandomizedSearchCV", "search.searches.BatchedRandomizedSearchCV", ""),
    # What a fit leaves behind.
    ("fit", "compat.fitting.Fitted", "core inputs encode split_seed batch_size"),
    (
        "training",
        "training.state.TrainedState",
        "model progress built_from hooks warm_start_report checkpoint_dir step_report",
    ),
    ("network", "model.model.Model", "module head schema input_dtypes"),
    (
        "progress",
        "training.progress.Progress",
        "seed step epoch open_epoch history mean_weights optimizer schedule loss_scale averaging "
        "best call best_epoch",
    ),
    # What is known of X.
    ("input", "compat.features.Input", "layout encoder"),
    ("layout", "compat.layout.Layout", "shape columns"),
    (
        "features",
        "inputs.schema.Schema",
        "shape integer n_ids sparse columns knots labels_per_step",
    ),
    (
        "TableEncoder",
        "compat.tables.encoder.TableEncoder",
        "n_features_in_ feature_names_in_ _layout _columns _flagged _varying _scaling",
    ),
    ("column.ignored", "compat.tables.columns.Ignored", "reason"),
    ("column.number", "compat.tables.columns.Number", "decimal_mark from_text lenient"),
    ("column.date", "compat.tables.columns.Date", "dayfirst zone lenient"),
    ("column.category", "compat.tables.columns.Category", "levels n_rare"),
    ("scaling", "compat.tables.scaling.Scaling", "centre scale knots"),
    ("TokenEncoder", "compat.tokens.TokenEncoder", "vocabulary_ n_tokens_"),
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
        "key_ label_name_ label_shape_ label_columns_ declared_shape_ per_step_ predicts_labels_",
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
    ("heads.Poisson", "heads.regression.Poisson", ""),
    ("heads.Quantile", "heads.regression.Quantile", "levels_"),
    ("heads.Multi", "heads.multi.Multi", "loss_weights_"),
    # Modules. Their weights and submodules are the fields of any torch module.
    ("nn.MLP", "nn.mlp.MLP", ""),
    ("nn.TabularNet", "nn.tabular.TabularNet", "n_members n_outputs dropout"),
    ("nn.TextCNN", "nn.text_cnn.TextCNN", "filter_widths"),
    ("nn.Recurrent", "nn.recurrent.Recurrent", "per_step"),
    ("nn.ImageCNN", "nn.image.ImageCNN", ""),
    ("layer.outputs", "nn.layers.Outputs", "n_outputs"),
    ("layer.sparse_linear", "nn.layers.SparseLinear", "sparse"),
    ("layer.token_embedding", "nn.layers.TokenEmbedding", "word_dropout"),
    ("layer.ensemble_linear", "nn.tabular.MemberLinear", ""),
    ("layer.piecewise_linear", "nn.tabular.PiecewiseLinear", ""),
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
    ("metric.of_all_rows", "metrics.whole.OfAllRows", ""),
    ("metric.ranking", "metrics.whole.Ranking", "average labels pos_label"),
    ("metric.roc_auc", "metrics.whole.RocAuc", ""),
    ("metric.average_precision", "metrics.whole.AveragePrecision", ""),
    ("metric.custom", "metrics.foreign.Custom", "fn"),
    ("metric.scorer", "metrics.foreign.SklearnScorer", "scorer"),
    ("metric.torchmetrics", "metrics.foreign.TorchMetric", "_template"),
    # What metrics remember of the rows that they have seen.
    ("summary", "metrics.states.State", ""),
    ("summary.mean", "metrics.states.Mean", "weight value"),
    ("summary.root_mean_square", "metrics.states.RootMeanSquare", ""),
    ("summary.spread", "metrics.states.Spread", "pivot offset deviation"),
    ("summary.pair", "metrics.states.Pair", "first second"),
    ("summary.sums", "metrics.states.Sums", "sums"),
    ("summary.sums_by_key", "metrics.states.SumsByKey", "keys sums"),
    ("summary.rows", "metrics.states.Rows", "blocks"),
    ("summary.torchmetrics", "metrics.foreign._TorchMetricState", "metric"),
    ("coded_labels", "metrics.values.Coded", "codes labels are_columns"),
    # The rest of the public API, which an argument may hold.
    ("Inputs", "inputs.named.Inputs", "_data"),
    ("hooks.Hook", "hooks.protocol.Hook", ""),
    ("hooks.Run", "hooks.protocol.Run", ""),
    ("hooks.TensorBoard", "hooks.reporting.TensorBoard", "log_dir run_dir_ _writer"),
    ("plot.HistoryDisplay", "plot.HistoryDisplay", "history best_epoch"),
    ("plot.SearchDisplay", "plot.SearchDisplay", "cv_results score_name"),
    ("array_input_fn", "inputs.arrays.array_input_fn", ""),
    ("parquet_input_fn", "inputs.parquet.input_fn.parquet_input_fn", ""),
    ("load", "storage.loading.load", ""),
    ("metrics.get", "metrics.registry.get", ""),
    ("metrics.names", "metrics.registry.names", ""),
    ("metrics.custom", "metrics.foreign.custom", ""),
]

MODULE_FIELDS = "_parameters _buffers _modules training _non_persistent_buffers_set"
