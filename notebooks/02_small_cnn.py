# ---
# jupyter:
#   jupytext:
#     formats: ipynb,py:percent
#     notebook_metadata_filter: -jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Is a small CNN with class weights enough?
#
# A blog post trains a small convolutional neural network (CNN) from scratch on chest radiographs, uses class weights
# against the class imbalance, and reports very few false negatives: missed cases of pneumonia. We rerun its recipe with
# several seeds, and also without the class weights, to measure their effect.

# %% [markdown] tags=["not-in-reports"]
# **You will learn** to train a CNN in Keras, to read recall together with specificity, and to tell the effect of a
# setting from the variation between seeds.
#
# **By default this notebook shows recorded runs on the real images**, and downloads nothing. To train, set `data` to
# the Kermany directory or to "demo". The default settings train four networks, which takes hours on two cores: the
# Training section adds up their recorded times. A finished run is reused, and an interrupted one resumes.

# %% tags=["parameters"]
data: str = "recorded"  # or a directory, an archive, a label table, or "demo"
columns: dict = None  # the label table's column names, such as {"patient": "MRN"}
output_directory: str = None  # also write the records to this directory, as `pneumo reproduce --out` does
external: str = None  # labelled images from another hospital
seeds: list[int] = [0]  # the seeds to train; recorded results show all recorded seeds
quick: bool = False
epochs: int = None  # stated: up to 30. A demo or quick run uses 6
image_size: int = None  # stated: 224. A demo or quick run uses 48
batch_size: int = 32  # stated
learning_rate: float = 1e-3  # stated
compare_unweighted: bool = True  # also train without class weights
pairs: int = 1  # seeds 0 to pairs - 1 also train without class weights
antialias: bool = False  # stated: the repository's loader resizes without antialiasing
compare_grouped: bool = True  # seed 0 also trains on the grouped and random splits

# %% tags=["definition"]
from dataclasses import replace

import numpy as np
import pandas as pd
from IPython.display import Markdown, display

from pneumo_keras.data import Dataset, Split, load_dataset, make_split
from pneumo_keras.evaluation import HEADLINE_METRICS, interval_table, paired_difference, plots, score_groups
from pneumo_keras.studies import Report, format_table, validate_parameters

validate_parameters("small-cnn", globals(), epochs=1, image_size=16, learning_rate=0)
dataset = load_dataset(data, columns)
is_short_run = quick or dataset.is_demo
input_size = image_size or (48 if is_short_run else 224)

# %%
report = Report("small-cnn", dataset, quick, external=external)
report.require(dataset.is_kermany, "These images are not the whole Kermany set")

# %% [markdown]
# ## Claims
#
# The headline claim is the accuracy on the publisher's test directory. The post puts more weight on recall, and also
# describes the model as small and fast. Its repository adds three further metrics.

# %%
Markdown(report.study.published)

# %% [markdown]
# ## Method and deviations
#
# In the code, `# stated` marks a setting that the post or its repository gives.
#
# ### The images
#
# Pneumonia, the *positive* class, appears as *opacities*: white regions in lungs that should be dark. The test set is
# the publisher's test directory. For all our seeds, the validation set is the 20% of the train directory that the
# post's code samples with seed 123. A dataset without such directories is split by patient.


# %% tags=["definition"]
def make_published_split(dataset: Dataset, seed: int) -> Split:
    """Split the dataset as the post's repository does."""
    return make_split(dataset, dataset.main_split, seed, random_validation=0.2, validation_seed=123)  # stated


# %%
examples = report.examples(input_size)
caption = "Air is dark, and bone and fluid are bright, so pneumonia brightens parts of the lungs."
plots.image_grid(examples).titled("examples", report.examples_caption, caption)

# %%
main_split = dataset.main_split
labels = dataset.manifest.label
subsets = make_published_split(dataset, seeds[0]).subsets
class_counts = pd.DataFrame({name: labels[indices].value_counts() for name, indices in subsets.items()})
format_table(class_counts.T.rename(columns={0: "Normal", 1: "Pneumonia"}).rename_axis("subset"))

# %% [markdown]
# ### The model
#
# Each of four blocks applies a convolution and batch normalization, and halves the resolution. *Global average pooling*
# then reduces each feature map to its mean, which discards position. That keeps the parameter count low, because no
# dense layer takes a whole feature map as input.

# %% tags=["definition"]
import keras
from keras import layers


def build_model() -> keras.Model:
    """Build the post's CNN, which maps pixels from 0 to 255 to the probability of pneumonia."""
    inputs = keras.Input((input_size, input_size, 3))
    x = layers.Rescaling(1 / 255)(inputs)
    for filters, dropout_rate in [(32, 0.2), (64, 0.2), (128, 0.3), (256, 0.4)]:  # stated
        x = layers.Conv2D(filters, 3, padding="same")(x)
        x = layers.BatchNormalization()(x)
        x = layers.Activation("relu")(x)
        x = layers.MaxPooling2D(2)(x)
        x = layers.Dropout(dropout_rate)(x)
    x = layers.GlobalAveragePooling2D()(x)
    x = layers.Dense(128)(x)
    x = layers.BatchNormalization()(x)
    x = layers.Activation("relu")(x)
    x = layers.Dropout(0.5)(x)
    outputs = layers.Dense(1, activation="sigmoid")(x)
    return keras.Model(inputs, outputs)


# %%
layer_rows = [
    [type(layer).__name__, " x ".join(map(str, layer.output.shape[1:])), layer.count_params()]
    for layer in build_model().layers
]
format_table(pd.DataFrame(layer_rows, columns=["Layer", "Output shape", "Parameters"]))

# %% [markdown]
# ### Data augmentation
#
# *Data augmentation* transforms each training image at random in every epoch, which reduces overfitting.


# %% tags=["definition"]
def build_augmentation() -> keras.Layer:
    """Build the post's random rotation, zoom, translation and flip."""
    return keras.Sequential(
        [  # all stated
            layers.RandomRotation(0.022),  # a fraction of 360 degrees: about 8 degrees
            layers.RandomZoom(0.1, 0.1),  # each axis independently
            layers.RandomTranslation(0.08, 0.08),
            layers.RandomFlip("horizontal"),
        ]
    )


# %%
keras.utils.set_random_seed(0)
example_batch = examples[[0, 0, 0, -1, -1, -1], ..., None].astype("float32")
augmented_batch = build_augmentation()(example_batch, training=True)
caption = "Compare the three copies of each image: the network sees a different one in every epoch."
plots.image_grid(augmented_batch).titled("augmented", "One image of each class, augmented three times", caption)

# %% [markdown]
# ### Training
#
# *Class weights* multiply each image's loss, so that the minority class (normal) has the same total weight as the
# majority class (pneumonia). Two callbacks monitor the validation loss. `ReduceLROnPlateau` lowers the learning rate
# when it stops improving, and `EarlyStopping` ends the run and restores the weights of the best epoch.

# %% [markdown] tags=["interactive"]
# #### One model in plain Keras
#
# The next cell is a complete Keras program, and you can paste it into a project of your own. As shipped it trains a
# smaller network for a few seconds on **synthetic images**, so its scores are not meaningful and no report
# includes them. To train on radiographs, give `load_dataset` their directory, and raise `IMAGE_SIZE` and `EPOCH_COUNT`.
#
# 1. `to_tf_dataset` returns a `tf.data.Dataset`, which prepares the next batch while the current one trains.
# 2. A *distribution strategy* decides which devices hold the variables. With several GPUs, `create_strategy` returns a
#    `MirroredStrategy`: each GPU holds a replica of the model and takes a part of each batch, and their gradients are
#    combined. Create the model and the optimizer inside `strategy.scope()`. On one device the code is the same.
# 3. `compile` sets the optimizer, the loss and the metrics. `fit` trains, and returns each epoch's values.

# %% tags=["interactive", "nbval-ignore-output"]
from pneumo_keras.data import load_dataset, make_split  # before Keras, to enable TensorFlow's fast CPU kernels
from pneumo_keras.training import create_strategy

# isort: split
import keras
import numpy as np
import pandas as pd
from keras import layers
from sklearn.utils.class_weight import compute_class_weight

IMAGE_SIZE, BATCH_SIZE, EPOCH_COUNT = 48, 16, 8
keras.utils.set_random_seed(0)
image_dataset = load_dataset("demo")
split = make_split(image_dataset, "grouped", seed=0)
print(f"Training on {image_dataset.description}.")

# Every training batch must be large enough to give each device an image, so the last, smaller one is dropped.
train_batches = image_dataset.to_tf_dataset(split.train, IMAGE_SIZE, BATCH_SIZE, shuffle=True, drop_remainder=True)
validation_batches = image_dataset.to_tf_dataset(split.validation, IMAGE_SIZE, BATCH_SIZE)
train_labels = image_dataset.manifest.label[split.train]
class_weight = dict(enumerate(compute_class_weight("balanced", classes=np.array([0, 1]), y=train_labels)))

strategy = create_strategy()
with strategy.scope():
    model = keras.Sequential([keras.Input((IMAGE_SIZE, IMAGE_SIZE, 3)), layers.Rescaling(1 / 255)])
    model.add(layers.RandomFlip("horizontal"))  # active only in training
    for filter_count in (16, 32):
        model.add(layers.Conv2D(filter_count, 3, padding="same"))
        model.add(layers.BatchNormalization(momentum=0.8))  # the default of 0.99 needs hundreds of steps to converge
        model.add(layers.Activation("relu"))
        model.add(layers.MaxPooling2D(2))
    model.add(layers.GlobalAveragePooling2D())
    model.add(layers.Dense(1, activation="sigmoid"))
    model.compile(keras.optimizers.Adam(1e-2), "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])

fit_history = model.fit(
    train_batches,
    validation_data=validation_batches,
    epochs=EPOCH_COUNT,
    class_weight=class_weight,
    shuffle=False,  # the dataset shuffles itself
)
epoch_logs = pd.DataFrame(fit_history.history, index=pd.RangeIndex(1, EPOCH_COUNT + 1, name="epoch"))
history_axes = epoch_logs.plot(subplots=[("loss", "val_loss"), ("auc", "val_auc")], title=image_dataset.description)

# %% [markdown] tags=["interactive"]
# #### Training with many seeds
#
# A verdict needs many full-size runs. The package's `fit` makes the same `compile` and `fit` calls,
# under the same strategy. It also stores each finished run, resumes an interrupted one, and trains faster on a CPU.
# In a very short run it lowers batch normalization's momentum, as the cell above does.
# A `Recipe` holds the arguments of `compile` and `fit`, and a `Job` adds the model, the split and the seed.

# %% tags=["definition"]
from sklearn.utils.class_weight import compute_class_weight

from pneumo_keras.training import Job, Recipe


def compute_balanced_weights(labels: pd.Series) -> dict[int, float]:
    """Return the weight of each class: N / (2 * its image count)."""
    weights = compute_class_weight("balanced", classes=np.array([0, 1]), y=labels)
    return dict(enumerate(weights.tolist()))


def make_recipe(class_weights: bool | dict[int, float] = True) -> Recipe:
    """Return the post's training settings. `class_weights=True` balances each job's own training set."""
    return Recipe(  # all stated
        optimizer=keras.optimizers.Adam(learning_rate),
        loss="binary_crossentropy",
        epochs=epochs or (6 if is_short_run else 30),
        batch_size=batch_size,
        class_weights=class_weights,
        resize="antialiased" if antialias else "bilinear",
        augmentation=build_augmentation,
        callbacks=[
            keras.callbacks.EarlyStopping("val_loss", patience=10, restore_best_weights=True),
            keras.callbacks.ReduceLROnPlateau("val_loss", factor=0.2, patience=3, min_lr=1e-6),
        ],
        threshold=0.5,
    )


def make_jobs(dataset: Dataset) -> list[Job]:
    """Return the post's job for each seed, its unweighted controls, and seed 0 on the other splits."""
    if dataset.has_official_split:
        # The repository counts the whole train directory, validation images included.
        train_directory = dataset.manifest.query("folder == 'train'")
        recipe = make_recipe(compute_balanced_weights(train_directory.label))
    else:
        recipe = make_recipe()
    jobs = []
    for seed in seeds:
        job = Job("small-cnn", build_model, recipe, dataset, make_published_split(dataset, seed))
        jobs.append(job)
        if seed < pairs and compare_unweighted:
            unweighted_recipe = replace(recipe, class_weights=False)
            jobs.append(replace(job, name="small-cnn-unweighted", recipe=unweighted_recipe, role="control"))
        if seed == 0 and compare_grouped:
            for split_name in ("grouped", "random"):
                if split_name != dataset.main_split:
                    jobs.append(replace(job, recipe=make_recipe(), split=make_split(dataset, split_name, seed)))
    return jobs


# %% [markdown]
# Each *run* trains one model on one split with one *seed*, which fixes its random numbers. All results below come from
# the runs' *records*: their training histories, predictions, file sizes and timings. The table lists the runs, with the
# floating-point format in which each one trained.

# %%
records = report.train(make_jobs(dataset))
runs = records.models.assign(minutes=records.models.training_seconds / 60)
run_table = runs[["model", "split", "seed", "epochs", "precision", "minutes"]].sort_values(["model", "split", "seed"])
format_table(run_table.rename(columns={"precision": "Number format", "minutes": "Training (minutes)"}), ".1f")

# %%
from pneumo_keras.messages import format_duration

seconds_by_seed = runs.groupby("seed").training_seconds.sum()
Markdown(
    f"Training took {format_duration(seconds_by_seed.sum())} in total, and {format_duration(seconds_by_seed.iloc[0])} "
    f"for the runs of seed {seconds_by_seed.index[0]}. The default settings train only seed 0."
)

# %%
Markdown(report.study.assumptions)

# %% [markdown]
# ## Results
#
# ### Learning curves

# %%
caption = (
    "Each line is one run, on logarithmic axes. A dot marks the epoch with the lowest validation loss, whose weights "
    "are restored. Each step down in the learning rate follows three epochs without improvement."
)
figure = plots.learning_curves(records.select("history", split=main_split))
figure.titled("learning-curves", f"Learning curves on the {main_split} split", caption)

# %% [markdown]
# ### The released model
#
# The author's repository contains the trained model, so it can be scored without retraining or seed variance. We
# download it at a pinned commit, verify its SHA-256, and score it on the original test files. The table's first row
# reads them as the repository's loader does. The other rows change only the *resize method*.
#
# Downsampling a radiograph to 224 pixels discards most of its pixels. An *antialiased* resize averages them all, which
# gives a smooth image. Keras's loader interpolates between the four nearest, which keeps high-frequency noise. The two
# look alike, but a network trained on one can fail on the other, so the resize method is part of a recipe.

# %%
from pneumo_keras.evaluation import build_prediction_table
from pneumo_keras.messages import InputError
from pneumo_keras.training import load_released_model

RELEASED_URL = (
    "https://raw.githubusercontent.com/har1prasad/Pneumonia-Detection-CNN/"
    "e8133ff6f9f5916be9237c58276df6c6c9fd1856/models/pneumonia_model.keras"
)
RELEASED_SHA256 = "356d135ce6fac308b4b4636b543d9d85aff0a85c8df01c2f9e46d0cdcb3fe8cb"


def predict_with_released_model(test_images: Dataset) -> pd.DataFrame:
    """Return the released model's predictions, with one subset per resize method."""
    import tensorflow as tf

    released_model = load_released_model(RELEASED_URL, RELEASED_SHA256)
    # The subset "test" is read as the repository's loader reads it.
    decoded_images = (tf.io.decode_image(path.read_bytes(), channels=3) for path in test_images.paths)
    pixels_by_subset = {"test": np.array([tf.image.resize(image, (224, 224)) for image in decoded_images])}
    for method in ("bilinear", "antialiased", "nearest"):
        gray_pixels = test_images.with_resize(method).pixels(224)
        pixels_by_subset[f"{method}, in 8 bits"] = gray_pixels[..., None].repeat(3, axis=-1)

    run_key = {"model": "small-cnn-released", "split": "official", "seed": 0}
    tables = []
    for subset, pixels in pixels_by_subset.items():
        probabilities = released_model.predict(pixels, verbose=0)[:, 0]
        tables.append(build_prediction_table(test_images.manifest, probabilities, subset=subset, **run_key))
    return pd.concat(tables)


has_originals = dataset.is_kermany and not dataset.is_resized and not dataset.is_recorded
if has_originals and not quick and "released_predictions" not in records.tables:
    try:
        report.keep(released_predictions=predict_with_released_model(dataset.subset(subsets["test"])))
    except InputError as error:
        print("The released model is not scored.", error, sep="\n")

# %% [markdown]
# A *false positive* is a normal image that is classified as pneumonia, and a *false negative* is the reverse. The *AUC*
# is the probability that a random positive image scores higher than a random normal one.

# %%
released_predictions = records.select("released_predictions")
if released_predictions.empty:
    display(Markdown("The released model is scored only in a full run on the original Kermany files."))
else:
    released_scores = score_groups(released_predictions, "subset", "accuracy", "auc").set_index("subset")
    is_error = released_predictions.prediction != released_predictions.label
    error_counts = is_error.groupby([released_predictions.subset, released_predictions.label]).sum().unstack()
    released_table = released_scores.join(error_counts.rename(columns={0: "False positives", 1: "False negatives"}))
    released_table = released_table.rename({"test": "the repository's loader"}).rename_axis("Resize method")
    display(format_table(released_table))

# %% [markdown]
# ### Verdicts
#
# The post reports one run, so we test whether its score lies in the 95% *prediction interval* of ours: the range in
# which a rerun with another seed is expected. That needs at least five seeds. Inside an interval more than 10
# percentage points wide the verdict is "inconclusive", but a score outside even such an interval does count. A claim
# that neither the released model nor any rerun reaches is "not reproduced".

# %%
training_set_weights = compute_balanced_weights(labels[subsets["train"]])
measured = {
    "Trainable parameters": records.models.trainable_parameters[0],
    "File under (MB)": records.models.file_bytes.max() / 1e6,
    "CPU latency under (ms)": records.select("models", split=dataset.main_split, role="main").latency_ms.mean(),
    "Class weight, normal": training_set_weights[0],
    "Class weight, pneumonia": training_set_weights[1],
}
remark = "Our reruns used an antialiased, resized copy of the images, unlike the author's." if report.is_resized else ""
report.judge(measured, {"small-cnn": remark})

# %% [markdown]
# ### Variation between seeds
#
# *Sensitivity*, or recall, is the fraction of positive images that are classified correctly. *Specificity* is the same
# for normal images. Both depend on the *decision threshold*, the probability from which the prediction is pneumonia.
# The AUC depends only on the ranking of the images. The table gives each run's test scores.

# %%
test_predictions = records.select("predictions", subset="test", split=main_split)
run_scores = score_groups(test_predictions, ["model", "seed"], *HEADLINE_METRICS)
format_table(run_scores.sort_values(["model", "seed"]))

# %%
weighted_predictions = records.select("predictions", subset="test", split=main_split, role="main")
first_runs = list(weighted_predictions.groupby("seed"))[:4]
caption = "Rows are true classes and columns are predictions, so the upper right cell counts false positives."
figure = plots.confusion_matrices({f"Seed {seed}": rows for seed, rows in first_runs})
figure.titled("confusion", "Test confusion matrices of the first seeds, with class weights", caption)

# %%
caption = (
    "Each line is one run. A better ranking bends the ROC curve to the upper left, and the precision-recall curve to "
    "the upper right. Probabilities are calibrated if the third curve follows the diagonal."
)
plots.score_curves(test_predictions).titled("curves", "Test curves at every threshold", caption)

# %% [markdown]
# ### What do the class weights do?
#
# The post credits them for its recall. But they increase the loss of *normal* images, which should shift predictions
# toward "normal": higher specificity and lower recall. We test that with *paired* runs, which share their split,
# initial weights and batch order. The confidence interval of their difference accounts for both test patients and
# seeds, so it needs at least two pairs. A difference is *statistically significant* if its interval excludes zero.
#
# Look at the learning curves as well. If the validation loss fluctuates between epochs, the balance of false positives
# and false negatives depends on which epoch is restored, and separating that from the class weights takes many pairs.
# If sensitivity and specificity change but the AUC does not, the runs rank the images about equally well, and differ
# only in their effective threshold.

# %%
METRIC_LABELS = {"accuracy": "Accuracy", "sensitivity": "Sensitivity", "specificity": "Specificity", "auc": "AUC"}

unweighted_predictions = records.select("predictions", subset="test", split=main_split, role="control")
pair_count = unweighted_predictions.seed.nunique()
class_weight_summary = "No run was trained without class weights."
if pair_count:
    paired_predictions = weighted_predictions[weighted_predictions.seed.isin(unweighted_predictions.seed)]
    weighted_scores = score_groups(paired_predictions, "seed", *HEADLINE_METRICS).set_index("seed")
    unweighted_scores = score_groups(unweighted_predictions, "seed", *HEADLINE_METRICS).set_index("seed")
    differences = {
        metric: paired_difference(paired_predictions, unweighted_predictions, metric) for metric in HEADLINE_METRICS
    }
    comparison_rows = []
    for metric, label in METRIC_LABELS.items():
        score_format = ".3f" if metric == "auc" else ".1%"
        difference = differences[metric]
        row = {
            "Metric": label,
            "Weighted": format(weighted_scores[metric].mean(), score_format),
            "Unweighted": format(unweighted_scores[metric].mean(), score_format),
            "Difference (95% confidence interval)": f"{difference:+.3f}" if metric == "auc" else difference.points,
            "Pairs where weighted is higher": f"{(weighted_scores > unweighted_scores)[metric].sum()} of {pair_count}",
        }
        comparison_rows.append(row)
    display(format_table(pd.DataFrame(comparison_rows)))

    class_weight_summary = (
        f"Class weights change specificity by {differences['specificity'].points} "
        f"and sensitivity by {differences['sensitivity'].points}"
    )
    is_significant = differences["specificity"].sign or differences["sensitivity"].sign
    if pair_count == 1:
        class_weight_summary += ", in one pair of runs, which cannot measure seed variance."
    elif is_significant:
        class_weight_summary += f", over {pair_count} paired seeds."
    else:
        class_weight_summary += f": not statistically significant ({pair_count} paired seeds)."

# %% [markdown]
# ### Other splits
#
# The validation images come from the same directory as the training images, and often from the same patients. The test
# directory has other patients. So does the test set of the `grouped` split, but it is sampled from both directories.
# The `random` split samples single images from both. Each cell gives the mean over the seeds and, with at least five,
# the 95% prediction interval.

# %%
internal_predictions = records.select("predictions", role="main").query("subset != 'external'")
split_scores = interval_table(internal_predictions, ["split", "subset"])
format_table(split_scores)

# %% [markdown]
# ### Another hospital
#
# *External* images come from another hospital, and no run was trained on them. Patients who are more ill are more often
# imaged lying down, from the front (anteroposterior or *AP* view), than standing, from the back (posteroanterior or
# *PA* view). The view is therefore a *confounder*: a model can score well by recognizing it instead of the disease. If
# the views are known, a second table scores each one separately.

# %%
external_predictions = records.select("predictions", subset="external", role="main")
if external_predictions.empty:
    display(Markdown("No external images were scored. The parameter `external` adds them."))
else:
    display(Markdown(f"External data: {report.external_name}."))
    display(format_table(interval_table(external_predictions, ["model", "split"])))

scores_by_view = report.score_external_by_view()
if scores_by_view is not None:
    display(format_table(scores_by_view))

# %% [markdown]
# ### Regions that drive the predictions
#
# *Grad-CAM* shows which regions drive a prediction, by weighting the last feature map with the output's gradient. The
# mean map shows which regions the network tends to use, at the low resolution of that feature map. It cannot show what
# the network detects there, or that this is disease.

# %%
report.heat_maps()

# %% [markdown]
# ## Discussion

# %%
headline_claim = next(claim for claim in report.study.claims if claim.headline)
verdict = records.findings.set_index("claim").verdict[headline_claim.name]
main_scores = split_scores[split_scores.split == main_split].set_index("subset")
test_scores = main_scores.loc["test"]
seed_accuracies = score_groups(weighted_predictions, "seed", "accuracy").accuracy
best_accuracy = seed_accuracies.max()

headline = f"Our best rerun of the recipe scores {best_accuracy:.1%}."
released_summary = ""
if not released_predictions.empty:
    released_accuracy = released_scores.accuracy["test"]
    headline = (
        f"Our best rerun of the recipe scores {best_accuracy:.1%}, and the author's released model "
        f"{released_accuracy:.1%}."
    )
    released_summary = (
        f"The author's released model scores {released_accuracy:.1%} with the repository's loader, and "
        f"{released_scores.accuracy['antialiased, in 8 bits']:.1%} if the images are resized with antialiasing. "
    )
seed_count = test_scores.seeds
seed_text = "one seed" if seed_count == 1 else f"{seed_count} seeds"
inputs = " on a resized copy of the images" if report.is_resized else ""
report.conclude(
    f"A blog post reports a test accuracy of {headline_claim.printed} for a small CNN with class weights. We reran its "
    f"recipe{inputs} with {seed_text}. The mean test accuracy is {test_scores.accuracy.value:.1%}, and the "
    f"verdict is *{verdict}*. {released_summary}Our reruns detect {test_scores.sensitivity.value:.1%} of the pneumonia "
    f"images, and classify {1 - test_scores.specificity.value:.1%} of the normal ones as pneumonia. "
    f"{class_weight_summary}",
    headline=headline,
)
report.save()

# %%
discussion = (
    f"Always predicting pneumonia has perfect recall and a test accuracy of {weighted_predictions.label.mean():.1%}, "
    "so a recall must be read together with its specificity, which for our reruns is "
    f"{test_scores.specificity.value:.1%}. Their accuracy is {main_scores.accuracy['validation'].value:.1%} on the "
    f"validation set and {test_scores.accuracy.value:.1%} on the test set."
)
if seed_count > 1:
    discussion += (
        f" Test accuracy ranges from {seed_accuracies.min():.1%} to {best_accuracy:.1%} over the seeds, which is why "
        "we compare the published score with all of them, and not with one rerun."
    )
Markdown(discussion)

# %% [markdown]
# ### Limitations
#
# The post reports one run, and we cannot tell whether its repository holds that run's model. A verdict therefore says
# whether this recipe and that file give the published score, and not whether the author observed it. The other splits
# are trained only with seed 0, so their scores have no interval.
#
# ### Takeaways
#
# - One run is one random sample. Compare a published score with the distribution of reruns, not only with their mean.
# - Preprocessing is part of the model. Resize new images exactly as the training images were resized.
# - Recall alone proves little, because always predicting pneumonia makes it perfect. Report specificity with it.
# - A validation score predicts the test score only if both sets come from the same distribution.

# %% [markdown] tags=["not-in-reports"]
# ## Exercises
#
# 1. From `records.predictions`, find the first seed's highest threshold with at least 99% sensitivity on the
#    *validation* set. What does it score on the test set, and why must it not be chosen there?
# 2. In the first pair, adjust the unweighted run's threshold until it reaches the weighted run's validation
#    sensitivity. How much of the difference between them remains?
# 3. With `data` set, train the first job again without augmentation. What happens to the training loss, and to the
#    validation loss?
