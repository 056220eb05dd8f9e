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
# # Does EfficientNetB4 with a convolution head reach its published scores?
#
# Inbalatha and Raghu add one 3 x 3 convolution to a network that was pretrained on ImageNet, split the radiographs at
# random, and describe the result as robust to imaging variability. We rerun that recipe on their type of split and on
# two others, and then test it on corrupted images.

# %% [markdown] tags=["not-in-reports"]
# **You will learn** to do transfer learning in Keras, to write an augmentation layer, and to turn a claim of robustness
# into a test.
#
# **By default this notebook shows recorded runs on the real images**, and downloads nothing. To train, set `data` to
# the Kermany directory or to "demo". The backbone's features are cached once, which takes 7 GB of disk and longer than
# any run. The Training section gives the recorded time of the runs themselves.

# %% tags=["parameters"]
data: str = "recorded"  # or a directory, an archive, a label table, or "demo"
columns: dict = None  # the label table's column names, such as {"patient": "MRN"}
output_directory: str = None  # also write the records to this directory, as `pneumo reproduce --out` does
external: str = None  # labelled images from another hospital
seeds: list[int] = [0]  # the seeds to train; recorded results show all recorded seeds
quick: bool = False
epochs: int = None  # assumed: 30. A demo or quick run uses 4
image_size: int = None  # assumed: 224. A demo or quick run uses 64
batch_size: int = 32  # assumed
learning_rate: float = 1e-3  # stated
head_filters: int = 64  # assumed
shear_degrees: float = 0.2  # assumed: what "shear 20%" means in Keras's ImageDataGenerator
views: int = None  # unlike the paper: 6 cached augmented copies of each image. A demo or quick run uses 1
fresh_augmentation: bool = False  # augment and run the backbone in every epoch, without cached views: for a GPU
fine_tune: bool = False  # also train the backbone, with fresh augmentation: for a GPU
variations: list[str] = []  # other points of the grid: 380px-frozen, 224px-fine-tuned, 380px-fine-tuned
compare_splits: bool = True  # also train on the official and grouped splits

# %% tags=["definition"]
import math
from functools import cache, partial
from itertools import product

import numpy as np
import pandas as pd
from IPython.display import Markdown, display

from pneumo_keras.data import Dataset, available_splits, load_dataset, make_split
from pneumo_keras.evaluation import HEADLINE_METRICS, interval_table, plots, score_groups
from pneumo_keras.messages import InputError
from pneumo_keras.studies import Report, find_current_study, format_table, validate_parameters

validate_parameters(
    "efficientnet", globals(), epochs=1, image_size=32, learning_rate=0, head_filters=1, shear_degrees=0, views=1
)
dataset = load_dataset(data, columns)
is_short_run = quick or dataset.is_demo
input_size = image_size or (64 if is_short_run else 224)

# %%
report = Report("efficientnet", dataset, quick, external=external)
report.require(dataset.is_kermany, "These images are not the whole Kermany set")

# %% [markdown]
# ## Claims
#
# The headline claim is the accuracy on a random 10% of the images. All the claims come from the abstract, which is the
# only part of the paper that we had. The Matthews correlation coefficient (*MCC*) and *Cohen's kappa* measure agreement
# with the labels, where 0 is chance and 1 is perfect. *Positive predictive value* is another name for precision.

# %%
Markdown(report.study.published)

# %% [markdown]
# ## Method and deviations
#
# In the code, `# stated` marks a setting that the paper gives, and `# assumed` one that we had to choose.
#
# ### The images
#
# The paper pools all the radiographs and tests on a `random` 10%. We add two harder splits: `grouped` keeps all of a
# patient's images in one subset, and `official` tests on the publisher's test directory.

# %%
examples = report.examples(input_size)
caption = "Air is dark, and bone and fluid are bright, so pneumonia brightens parts of the lungs."
plots.image_grid(examples).titled("examples", report.examples_caption, caption)

# %% [markdown]
# ### The model
#
# The *backbone*, pretrained on ImageNet's photographs, maps an image to a low-resolution feature map with 1,792
# channels. It is *frozen*: only the *head*, the layers that we add, is trained. The head's convolution combines
# neighboring positions of the feature map before they are pooled, so it can respond to the spatial arrangement of
# features. A demo downloads nothing and uses random weights. In the table of layers, `Functional` is the backbone.

# %% tags=["definition"]
import keras
from keras import layers

from pneumo_keras.training import imagenet_scaling, load_backbone, select_weights

load_frozen_backbone = cache(load_backbone)  # its weights never change, so all runs can share one instance


def build_model(size: int = input_size, trainable: bool = fine_tune) -> keras.Model:
    """Build EfficientNetB4 with a convolution head. `trainable` unfreezes the backbone."""
    backbone_loader = load_backbone if trainable else load_frozen_backbone
    backbone = backbone_loader("efficientnet_b4", size, trainable=trainable, weights=select_weights(dataset))
    inputs = keras.Input((size, size, 3))
    x = backbone(imagenet_scaling()(inputs))
    x = layers.Conv2D(head_filters, 3, padding="same", activation="relu")(x)  # stated
    x = layers.GlobalAveragePooling2D()(x)  # stated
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
# A frozen backbone always gives the same features for the same image, so it need not run in every epoch. We generate a
# few augmented *views* of each image, cache their features on disk, and sample one of them in each epoch. This differs
# from the paper, whose augmentation never repeats. Set `fresh_augmentation` to augment as the paper does.
#
# The abstract's settings resemble the arguments of Keras's `ImageDataGenerator`, so our layer does what that
# class did: one affine transform about the image center, with the nearest pixel filling any area outside the image.

# %% tags=["definition"]
from keras import ops


class RandomAffine(layers.Layer):
    """Rotate, shift, shear and flip each square image at random, in one bilinear resampling."""

    def __init__(self, rotation_degrees: float, shift_fraction: float, shear_degrees: float) -> None:
        super().__init__()
        # The largest magnitudes of the angle, horizontal shift, vertical shift, shear and flip.
        self.limits = [math.radians(rotation_degrees), shift_fraction, shift_fraction, math.radians(shear_degrees), 1]
        self.generator = keras.random.SeedGenerator()

    def call(self, images: keras.KerasTensor) -> keras.KerasTensor:
        """Transform each image with its own uniformly sampled parameters."""
        samples = keras.random.uniform((ops.shape(images)[0], 5), -1, 1, seed=self.generator)
        parameters = samples * ops.array(self.limits, "float32")
        return self.apply_transform(images, *ops.unstack(parameters, 5, axis=1))

    def apply_transform(self, images: keras.KerasTensor, *parameters: keras.KerasTensor) -> keras.KerasTensor:
        """Transform `images` by five vectors in the order of `limits`. A negative `flip` mirrors an image."""
        angle, shift_x, shift_y, shear, flip = parameters
        size = images.shape[1]
        center = (size - 1) / 2
        cos, sin = ops.cos(angle), ops.sin(angle)
        flip_sign = ops.where(flip < 0, -1.0, 1.0)
        # The matrix maps an output pixel (x, y) to its source (xx * x + xy * y + x0, yx * x + yy * y + y0).
        xx, xy = cos * flip_sign, -ops.sin(angle + shear)
        yx, yy = sin * flip_sign, ops.cos(angle + shear)
        x0 = center * (1 - xx - xy) + size * (cos * shift_x - sin * shift_y)
        y0 = center * (1 - yx - yy) + size * (sin * shift_x + cos * shift_y)
        zeros = ops.zeros_like(angle)
        matrix = ops.stack([xx, xy, x0, yx, yy, y0, zeros, zeros], axis=1)
        return ops.image.affine_transform(images, matrix, fill_mode="nearest")

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return `input_shape`, which the layer preserves."""
        return input_shape


def build_augmentation() -> keras.Layer:
    """Build the paper's augmentation."""
    return RandomAffine(rotation_degrees=5, shift_fraction=0.1, shear_degrees=shear_degrees)  # stated


def augment_images(images: np.ndarray) -> np.ndarray:
    """Return one augmented view of each image."""
    return build_augmentation()(images)


# %%
keras.utils.set_random_seed(0)
example_batch = examples[[0, 0, 0, -1, -1, -1], ..., None].astype("float32")
caption = "Compare the three copies of each image. Streaks at an edge are the nearest pixels, filling the shifted area."
figure = plots.image_grid(augment_images(example_batch))
figure.titled("augmented", "One image of each class, augmented three times", caption)

# %% [markdown]
# ### A robustness test
#
# The abstract calls the model robust, but gives no number. So we defined a test in advance: apply four *corruptions* to
# one run's test images, and call the model robust if no *mild* corruption lowers its accuracy by 2 percentage points.
# The strong corruptions show where it fails. None of them is used in training. KerasCV's layers are active outside
# training too, which suits a test.

# %% tags=["definition"]
import keras_cv

from pneumo_keras.training import Run


def compress_images(images: np.ndarray, quality: int) -> np.ndarray:
    """Apply JPEG compression at `quality`."""
    return 255 * keras_cv.layers.RandomJpegQuality((quality, quality))(images / 255)  # the layer expects 0 to 1


def blur_images(images: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian blur with a standard deviation of `sigma` pixels."""
    return keras_cv.layers.RandomGaussianBlur(9, (sigma, sigma))(images)


def reduce_contrast(images: np.ndarray, fraction: float) -> np.ndarray:
    """Multiply the contrast by 1 - `fraction`."""
    return keras_cv.layers.RandomContrast((0, 255), (fraction, -fraction))(images)


def rotate_images(images: np.ndarray, degrees: float) -> np.ndarray:
    """Rotate by exactly `degrees`."""
    return keras_cv.layers.RandomRotation((degrees / 360, degrees / 360))(images)


MILD_CORRUPTIONS = {
    "JPEG quality 50": partial(compress_images, quality=50),
    "blur of 0.7 px": partial(blur_images, sigma=0.7),
    "20% less contrast": partial(reduce_contrast, fraction=0.2),
    "rotation by 5 degrees": partial(rotate_images, degrees=5),
}
STRONG_CORRUPTIONS = {
    "JPEG quality 15": partial(compress_images, quality=15),
    "blur of 1.5 px": partial(blur_images, sigma=1.5),
    "50% less contrast": partial(reduce_contrast, fraction=0.5),
    "rotation by 15 degrees": partial(rotate_images, degrees=15),
}
CORRUPTIONS = MILD_CORRUPTIONS | STRONG_CORRUPTIONS


def evaluate_corruptions(run: Run, external: Dataset | None) -> dict[str, pd.DataFrame]:
    """Return the run's predictions on its test images, with one subset per corruption."""
    test_images = run.get_images("test")
    tables = [run.predict(test_images, name, corruption) for name, corruption in CORRUPTIONS.items()]
    return {"predictions": pd.concat(tables)}


# %%
corrupted_examples = np.concatenate([corruption(example_batch[:1]) for corruption in STRONG_CORRUPTIONS.values()])
caption = "Each panel is the same image after one corruption. The mild corruptions are weaker versions of these."
plots.image_grid(corrupted_examples, list(STRONG_CORRUPTIONS)).titled("corruptions", "The strong corruptions", caption)

# %% [markdown]
# ### Training
#
# We evaluate the last epoch, because the paper mentions no early stopping. The abstract also omits the image size and
# whether the backbone is *fine-tuned*, that is, trained with the head. `claims.toml` fixes a *grid* of the usual
# choices: 224 px and B4's native 380 px, each frozen and fine-tuned. A default run trains the first, and `variations`
# adds others.

# %% [markdown] tags=["interactive"]
# #### One model in plain Keras
#
# The next cell is a complete Keras program for transfer learning, and you can paste it into a project of your own. As
# shipped it trains briefly on **synthetic images** and the backbone's first two stages with random weights, so its
# scores are not meaningful and no report includes them. To train on radiographs, give `load_dataset` their
# directory, and raise `IMAGE_SIZE` and `EPOCH_COUNT`. It then downloads the whole backbone's ImageNet weights.
#
# 1. `to_tf_dataset` returns a `tf.data.Dataset`. Augmenting in its `map` keeps the random layers out of the model.
# 2. Create the model and the optimizer inside `strategy.scope()`. With several GPUs, `create_strategy` returns a
#    `MirroredStrategy`, which gives each GPU a replica of the model and a part of each batch.
# 3. `ReduceLROnPlateau` multiplies the learning rate by `factor` after `patience` epochs without improvement.

# %% tags=["interactive", "nbval-ignore-output"]
from pneumo_keras.data import load_dataset, make_split  # before Keras, to enable TensorFlow's fast CPU kernels
from pneumo_keras.training import create_strategy, imagenet_scaling, load_backbone

# isort: split
import keras
import pandas as pd
from keras import layers

IMAGE_SIZE, BATCH_SIZE, EPOCH_COUNT = 48, 32, 6
keras.utils.set_random_seed(0)
image_dataset = load_dataset("demo")
split = make_split(image_dataset, "grouped", seed=0)
print(f"Training on {image_dataset.description}.")

# Every training batch must be large enough to give each device an image, so the last, smaller one is dropped.
train_batches = image_dataset.to_tf_dataset(split.train, IMAGE_SIZE, BATCH_SIZE, shuffle=True, drop_remainder=True)
validation_batches = image_dataset.to_tf_dataset(split.validation, IMAGE_SIZE, BATCH_SIZE)
random_flip = layers.RandomFlip("horizontal")
train_batches = train_batches.map(lambda pixels, labels: (random_flip(pixels), labels))

strategy = create_strategy()
with strategy.scope():
    backbone_options = {"weights": "generated", "stages": 2} if image_dataset.is_demo else {"weights": "imagenet"}
    backbone = load_backbone("efficientnet_b4", IMAGE_SIZE, **backbone_options)
    backbone.trainable = False
    model_input = keras.Input((IMAGE_SIZE, IMAGE_SIZE, 3))
    features = backbone(imagenet_scaling()(model_input), training=False)
    features = layers.Conv2D(64, 3, padding="same", activation="relu")(features)
    features = layers.GlobalAveragePooling2D()(features)
    model = keras.Model(model_input, layers.Dense(1, activation="sigmoid")(features))
    model.compile(keras.optimizers.Adam(1e-3), "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])

fit_history = model.fit(
    train_batches,
    validation_data=validation_batches,
    epochs=EPOCH_COUNT,
    callbacks=[keras.callbacks.ReduceLROnPlateau("val_loss", factor=0.3, patience=3)],
    shuffle=False,  # the dataset shuffles itself
)
epoch_logs = pd.DataFrame(fit_history.history, index=pd.RangeIndex(1, EPOCH_COUNT + 1, name="epoch"))
history_axes = epoch_logs.plot(subplots=[("loss", "val_loss"), ("auc", "val_auc")], title=image_dataset.description)

# %% [markdown] tags=["interactive"]
# #### Training with many seeds
#
# That cell runs the frozen backbone again in every epoch. The package's `fit` makes the same `compile` and `fit` calls,
# under the same strategy, but computes the backbone's features once for all epochs and seeds. It also stores each
# finished run and resumes an interrupted one. A `Recipe` holds the arguments of `compile` and `fit`, and a `Job` adds
# the model, the split and the seed.

# %% tags=["definition"]
from pneumo_keras.training import Job, Recipe


def make_recipe(trainable: bool = fine_tune) -> Recipe:
    """Return the paper's training settings. Only a frozen backbone can use cached views."""
    uses_cached_views = not (fresh_augmentation or trainable)
    view_count = views or (1 if is_short_run else 6)
    return Recipe(
        optimizer=keras.optimizers.Adam(learning_rate),  # stated
        loss="binary_crossentropy",  # stated
        epochs=epochs or (4 if is_short_run else 30),
        batch_size=batch_size,
        resize="nearest",  # assumed: as ImageDataGenerator does
        views=[augment_images] * view_count if uses_cached_views else (),
        augmentation=None if uses_cached_views else build_augmentation,
        callbacks=[keras.callbacks.ReduceLROnPlateau("val_loss", factor=0.3, patience=3)],  # stated
    )


def make_variation_jobs(dataset: Dataset) -> list[Job]:
    """Return the jobs for the settings in `variations`, on the paper's split."""
    grid = find_current_study("efficientnet").grid
    settings_by_name = {
        f"{size}px-{'fine-tuned' if trainable else 'frozen'}": (size, trainable)
        for size, trainable in product(grid["image_size"], grid["fine_tune"])
        if (size, trainable) != (image_size or 224, fine_tune)
    }
    jobs = []
    for variation in variations:
        if variation not in settings_by_name:
            raise InputError(f"variations takes {', '.join(settings_by_name)}, not '{variation}'.")
        size, trainable = settings_by_name[variation]
        name = f"efficientnet-b4, {variation}"
        model_builder = partial(build_model, size // 4 if is_short_run else size, trainable)
        settings = {"varies": "efficientnet-b4", "image_size": size, "fine_tune": trainable}
        for seed in seeds:
            split = make_split(dataset, "random", seed)
            recipe = make_recipe(trainable)
            jobs.append(Job(name, model_builder, recipe, dataset, split, role="variation", settings=settings))
    return jobs


def make_jobs(dataset: Dataset) -> list[Job]:
    """Return a job for each split and seed, followed by the variations."""
    split_names = available_splits(dataset, first="random") if compare_splits else ["random"]
    splits = [make_split(dataset, split_name, seed) for split_name in split_names for seed in seeds]
    jobs = [Job("efficientnet-b4", build_model, make_recipe(), dataset, split) for split in splits]
    return jobs + make_variation_jobs(dataset)


# %% [markdown]
# Each *run* trains one model on one split with one *seed*, which fixes its random numbers. The table counts the runs,
# and gives their mean training time, which excludes caching the features.

# %%
records = report.train(make_jobs(dataset), evaluate_run=evaluate_corruptions)
training_seconds = records.models.groupby(["model", "split"]).training_seconds
format_table(pd.DataFrame({"Runs": training_seconds.size(), "Minutes per run": training_seconds.mean() / 60}), ".1f")

# %%
Markdown(report.study.assumptions)

# %% [markdown]
# ## Results
#
# ### Learning curves

# %%
caption = (
    "Each line is one run, on logarithmic axes. A validation loss that rises while the training loss falls indicates "
    "overfitting. Each step down in the learning rate follows three epochs without improvement."
)
figure = plots.learning_curves(records.select("history", split="random", role="main"), mark_best=False)
figure.titled("learning-curves", "Learning curves on the random split", caption)

# %% [markdown]
# ### Robustness
#
# The table shows the effect of each corruption on the run that was tested with them. Pneumonia is the positive
# class: *sensitivity* is the recall of pneumonia, *specificity* is the recall of normal images, and the *AUC* is the
# probability that a random positive image scores higher than a random normal one. The *patient bootstrap* resamples the
# test patients with replacement, which gives a confidence interval for one fixed model.

# %%
from pneumo_keras.evaluation import compute_bootstrap_difference, compute_bootstrap_intervals

is_corrupted = records.predictions.subset.isin(CORRUPTIONS)
first_seed = records.predictions.seed[is_corrupted].iloc[0]
first_run = records.select("predictions", split="random", seed=first_seed, role="main")
predictions_by_subset = {subset: first_run[first_run.subset == subset] for subset in ["test", *CORRUPTIONS]}
clean_predictions = predictions_by_subset["test"]

robustness = score_groups(pd.concat(predictions_by_subset.values()), "subset", *HEADLINE_METRICS).set_index("subset")
robustness["Change in accuracy (95% patient bootstrap interval)"] = pd.Series(
    {
        name: compute_bootstrap_difference(predictions_by_subset[name], clean_predictions, "accuracy").points
        for name in CORRUPTIONS
    }
)
format_table(robustness.rename({"test": "none"}).rename_axis("Corruption"))

# %% [markdown]
# ### Verdicts
#
# A claim is reproduced if it lies in the 95% *prediction interval* of at least five seeds: the range in which a rerun
# with another seed is expected. Each seed has its own test set. A claim that is better than the whole interval is
# "not reproduced" only if that holds at every point of the grid, and "inconclusive" if some were not run.

# %%
worst_mild_corruption = robustness.accuracy[list(MILD_CORRUPTIONS)].idxmin()
accuracy_drop = robustness.accuracy["test"] - robustness.accuracy[worst_mild_corruption]
accuracy_estimate = compute_bootstrap_intervals(clean_predictions, ["accuracy"])["accuracy"]
measured = {
    "Robustness": "The abstract names no corruption and no bound. Our own test is listed separately, as a goal.",
    "No mild corruption lowers accuracy by 2 percentage points": 100 * accuracy_drop,
    "Images": len(dataset),
    "Accuracy, lower end of its 95% interval": accuracy_estimate.low,
    "Accuracy, upper end of its 95% interval": accuracy_estimate.high,
}

remark = "We had only the abstract, so we assumed several settings, and our ImageNet weights may differ."
all_variations = ["380px-frozen", "224px-fine-tuned", "380px-fine-tuned"]
trained_models = set(records.models.model)
missing_variations = [name for name in all_variations if f"efficientnet-b4, {name}" not in trained_models]
if missing_variations:
    remark += f" Not run: {', '.join(missing_variations)}."
if report.is_resized:
    remark += " Our images are a resized copy."
report.judge(measured, {"efficientnet-b4": remark})

# %%
test_predictions = records.select("predictions", subset="test", role="main")
first_seed_predictions = test_predictions[test_predictions.seed == first_seed]
caption = "Rows are true classes and columns are predictions, so the upper right cell counts false positives."
figure = plots.confusion_matrices({f"{name} split": rows for name, rows in first_seed_predictions.groupby("split")})
figure.titled("confusion", f"Test confusion matrices of seed {first_seed}", caption)

# %%
random_split_predictions = test_predictions.query("split == 'random'")
caption = (
    "Each line is one run. A better ranking bends the ROC curve to the upper left, and the precision-recall curve to "
    "the upper right. Probabilities are calibrated if the third curve follows the diagonal."
)
plots.score_curves(random_split_predictions).titled("curves", "Test curves on the random split", caption)

# %% [markdown]
# ### Other splits
#
# If *data leakage*, the same patients in the training and test sets, inflated the score on the random split, `grouped`
# would score lower. If there is a *distribution shift* between the train and test directories, only `official` would.
# Each cell gives the mean over the seeds and, with at least five, the 95% prediction interval.

# %%
format_table(interval_table(records.select("predictions", subset="test"), ["model", "split"]))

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
run_scores = score_groups(test_predictions, ["split", "seed"], "accuracy")
accuracy_by_split = run_scores.groupby("split").accuracy.mean()
random_split_accuracies = run_scores.accuracy[run_scores.split == "random"]
headline_claim = next(claim for claim in report.study.claims if claim.headline)
verdict = records.findings.set_index("claim").verdict[headline_claim.name]
seed_count = len(random_split_accuracies)
seed_text = "one seed" if seed_count == 1 else f"{seed_count} seeds"
inputs = " on a resized copy of the images" if report.is_resized else ""

sentences = [
    f"Inbalatha and Raghu report an accuracy of {headline_claim.printed} for EfficientNetB4 with a convolution head, "
    "tested on a random 10% of the images.",
    f"We had only their abstract, so we assumed several settings, and reran that recipe{inputs} with {seed_text}.",
    f"The mean accuracy is {accuracy_by_split['random']:.1%}, and the verdict is *{verdict}*.",
]
headline = f"With settings assumed from the abstract, our best rerun scores {random_split_accuracies.max():.1%}"
if missing_variations:
    missing_settings = f"{len(missing_variations)} of the {len(all_variations) + 1} usual settings"
    sentences.append(f"We have not run {missing_settings} of image size and fine-tuning.")
    headline += f", and we have not run {missing_settings}"
if "official" in accuracy_by_split:
    sentences.append(f"On the official test set, the mean accuracy is {accuracy_by_split['official']:.1%}.")
sentences.append(
    f"The worst mild corruption, {worst_mild_corruption}, changes one run's accuracy by "
    f"{-100 * accuracy_drop:+z.1f} percentage points."
)
report.conclude(" ".join(sentences), f"{headline}.")
report.save()

# %%
SPLIT_DESCRIPTIONS = {
    "grouped": "Keeping each patient's images in one subset",
    "official": "Testing on the publisher's test directory",
}
effects = [
    f"{description} changes our mean accuracy by {100 * (accuracy_by_split[name] - accuracy_by_split['random']):+.1f} "
    "percentage points."
    for name, description in SPLIT_DESCRIPTIONS.items()
    if name in accuracy_by_split
]
Markdown(" ".join(["A score on a random split describes new images from the same pool as the training set.", *effects]))

# %% [markdown]
# ### Limitations
#
# The full paper may state settings that we had to assume, and a claim that we do not reach may hold with them. Our
# ImageNet weights and our cached views also differ from the likely original. The robustness test is our own, with one
# run and corruptions that we chose, so its outcome is no verdict on the authors' statement.
#
# ### Takeaways
#
# - A frozen backbone is a fixed function. Cache its features, and the head trains in minutes.
# - A claim of robustness is testable only if it names the corruptions and a bound. Fix both before you measure.
# - Evaluate one recipe on several splits, to learn how much of its score depends on the split.

# %% [markdown] tags=["not-in-reports"]
# ## Exercises
#
# 1. The abstract's two F1 scores fit a confusion matrix with 842 true positives, 13 false negatives, 14 false positives
#    and 303 true negatives. Compute its accuracy and Matthews correlation coefficient (MCC). What fraction of the
#    dataset would that test set be?
# 2. With `data` set, write a corruption that adds Gaussian noise with a standard deviation of 10 gray levels. How much
#    does it change the first run's accuracy?
