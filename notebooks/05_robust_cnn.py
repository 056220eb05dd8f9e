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
# # Can a small model generalize to the official test set?
#
# The papers' recipes score well on random splits, but on the publisher's test directory they have many *false
# positives*: normal images classified as pneumonia. In the train directory, the normal images were framed and encoded
# differently from the others, and a network can learn that *shortcut* along with the disease. Here we train the
# package's own model. It randomizes those properties with data augmentation, and its recipe is tuned on validation
# images in which they are randomized too.

# %% [markdown] tags=["not-in-reports"]
# **You will learn** to design augmentation against a shortcut, to select a recipe without the test set, and to detect
# images that a model should not classify.
#
# **By default this notebook shows recorded runs on the real images**, and downloads nothing. To train, set `data` to
# the Kermany directory or to "demo". The default settings train three networks, which takes over an hour on two cores.
# The Training section gives the recorded time of each run.

# %% tags=["parameters"]
data: str = "recorded"  # or a directory, an archive, a label table, or "demo"
columns: dict = None  # the label table's column names, such as {"patient": "MRN"}
output_directory: str = None  # also write the records to this directory, as `pneumo reproduce --out` does
external: str = None  # labelled images from another hospital
seeds: list[int] = [0]  # the seeds to train; recorded results show all recorded seeds
quick: bool = False
epochs: int = None  # 24. A demo or quick run uses 4
image_size: int = None  # 160. A demo or quick run uses 48
batch_size: int = 32
learning_rate: float = 1e-3  # the peak of the schedule
smallest_crop: float = 0.35  # the minimum area of a random crop, as a fraction of the image
tone: float = 0.3  # the strength of the random brightness, contrast and gamma
texture: float = 1.0  # the strength of the random sharpness and noise
standardise: bool = True  # normalize each image to mean 0 and standard deviation 1, inside the model
average_weights: bool = False  # finish with an exponential moving average of the weights
label_smoothing: float = 0.1  # the targets become 0.05 and 0.95
frozen_stages: int = 0  # the number of leading backbone stages to freeze, together with the stem
pretrained: bool = True  # a demo downloads nothing, and starts from random weights
compare_splits: bool = True  # also train on the grouped split, and seed 0 on the random split

# %% tags=["definition"]
import io
import math

import numpy as np
import pandas as pd
from IPython.display import Markdown, display

from pneumo_keras.data import Dataset, Split, load_dataset, make_split
from pneumo_keras.evaluation import HEADLINE_METRICS, interval_table, plots, score_groups
from pneumo_keras.studies import Report, format_table, validate_parameters

validate_parameters("robust-cnn", globals(), epochs=1, image_size=32, learning_rate=0, frozen_stages=0)
dataset = load_dataset(data, columns)
is_short_run = quick or dataset.is_demo
input_size = image_size or (48 if is_short_run else 160)

# %%
report = Report("robust-cnn", dataset, quick, external=external)
report.require(dataset.is_kermany, "These images are not the whole Kermany set")

# %% [markdown]
# ## Claims
#
# This study replicates no paper, so its claims are goals that we set ourselves. Some concern the recipe, and the others
# the *shipped* model: the recipe's first seed in the reference results, in the exported form that `pneumo predict`
# runs. AutoML Vision is Google's automatic model search, whose accuracy on this test set the MedMNIST v2 benchmark
# reports.

# %%
Markdown(report.study.published)

# %% [markdown]
# ## Method and deviations
#
# We fine-tune a small pretrained network with strong augmentation, and select its recipe on perturbed validation
# images.
#
# ### The images
#
# Look at what differs outside the lungs: how much of the frame the chest fills, and where the shoulders are. The
# `official` split tests on the publisher's test directory. The other two pool the directories: `grouped` splits them by
# patient, and `random` by image.

# %%
examples = report.examples(input_size)
caption = "Air is dark, and bone and fluid are bright, so pneumonia brightens parts of the lungs."
plots.image_grid(examples).titled("examples", report.examples_caption, caption)

# %% [markdown]
# ### The model
#
# The *backbone* is a ResNet18, pretrained on ImageNet, without its last stage. That stage has three quarters of the
# parameters, and its features are mostly specific to everyday objects. Unlike in the transfer-learning papers, the
# backbone is *fine-tuned*: all its layers are trained. In the table of layers, `Functional` is the backbone.

# %% tags=["definition"]
import keras
from keras import layers, ops

from pneumo_keras.training import imagenet_scaling, load_backbone, select_weights


def build_model() -> keras.Model:
    """Build the first three stages of ResNet18 with a linear head."""
    inputs = keras.Input((input_size, input_size, 3))
    scaling = layers.LayerNormalization([1, 2, 3], center=False, scale=False) if standardise else imagenet_scaling()
    weights = select_weights(dataset) if pretrained else "generated"
    backbone = load_backbone("resnet18", input_size, trainable=True, weights=weights, stages=3)
    if frozen_stages:
        last_frozen_layer = backbone.get_layer(f"layer{frozen_stages}.1.bn2")
        for layer in backbone.layers[: backbone.layers.index(last_frozen_layer) + 1]:
            layer.trainable = False
    x = backbone(scaling(inputs))
    x = layers.GlobalAveragePooling2D()(x)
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
# A network learns any feature that predicts the label. If the framing, exposure and sharpness of every image are
# randomized in each epoch, they no longer predict it, and the network must use the lungs. Small crops also require the
# evidence to be visible in a part of the chest.


# %% tags=["definition"]
class RandomAcquisition(layers.Layer):
    """Randomize the framing, exposure and sharpness of grayscale images, to simulate other X-ray equipment."""

    def __init__(self, smallest_crop: float, tone: float, texture: float) -> None:
        super().__init__()
        self.smallest_crop = smallest_crop
        self.tone = tone
        self.texture = texture
        self.generator = keras.random.SeedGenerator()

    def call(self, images: keras.KerasTensor) -> keras.KerasTensor:
        """Augment a batch of shape (images, size, size, 1), with pixels from 0 to 255."""
        images = self.randomize_framing(images / 255)
        images = self.randomize_exposure(images)
        images = self.randomize_sharpness(images)
        return 255 * ops.clip(images, 0, 1)

    def sample_uniform(self, images: keras.KerasTensor, low: float = -1, high: float = 1) -> keras.KerasTensor:
        """Return one random number per image, in a shape that broadcasts against `images`."""
        return keras.random.uniform((ops.shape(images)[0], 1, 1, 1), low, high, seed=self.generator)

    def randomize_framing(self, images: keras.KerasTensor) -> keras.KerasTensor:
        """Crop, stretch, rotate and flip horizontally, in one resampling."""
        scale = ops.sqrt(self.sample_uniform(images, self.smallest_crop, 1))
        stretch = ops.exp(self.sample_uniform(images) * math.log(4 / 3) / 2)
        width = ops.minimum(scale * stretch, 1)
        height = ops.minimum(scale / stretch, 1)
        angle = self.sample_uniform(images) * math.radians(10)
        center = (images.shape[1] - 1) / 2
        crop_center_x = center * (1 + (1 - width) * self.sample_uniform(images))
        crop_center_y = center * (1 + (1 - height) * self.sample_uniform(images))
        width *= ops.where(self.sample_uniform(images) < 0, -1.0, 1.0)  # a negative width flips the image

        # The matrix maps an output pixel (x, y) to its source (xx * x + xy * y + x0, yx * x + yy * y + y0).
        xx, xy = width * ops.cos(angle), -height * ops.sin(angle)
        yx, yy = width * ops.sin(angle), height * ops.cos(angle)
        x0 = crop_center_x - center * (xx + xy)
        y0 = crop_center_y - center * (yx + yy)
        zeros = ops.zeros_like(angle)
        matrix = ops.concatenate([xx, xy, x0, yx, yy, y0, zeros, zeros], axis=1)
        return ops.image.affine_transform(images, ops.reshape(matrix, (-1, 8)))

    def randomize_exposure(self, images: keras.KerasTensor) -> keras.KerasTensor:
        """Change the gamma, contrast and brightness."""
        gamma = ops.exp(self.tone * self.sample_uniform(images))
        contrast = 1 + self.tone * self.sample_uniform(images)
        brightness = 1 + self.tone * self.sample_uniform(images)
        images = ops.clip(images, 1e-4, 1) ** gamma
        mean = ops.mean(images, axis=(1, 2), keepdims=True)
        return ((images - mean) * contrast + mean) * brightness

    def randomize_sharpness(self, images: keras.KerasTensor) -> keras.KerasTensor:
        """Blur or sharpen by unsharp masking, and add uniform noise."""
        blurred = images
        for _ in range(2):  # a separable [1, 2, 1] filter, applied twice
            padded = ops.pad(blurred, [(0, 0), (1, 1), (1, 1), (0, 0)], "symmetric")
            blurred = padded[:, :-2] + 2 * padded[:, 1:-1] + padded[:, 2:]
            blurred = (blurred[:, :, :-2] + 2 * blurred[:, :, 1:-1] + blurred[:, :, 2:]) / 16
        noise = keras.random.uniform(ops.shape(images), -0.04, 0.04, seed=self.generator)
        noise_strength = self.sample_uniform(images, 0, 1)
        sharpness = self.sample_uniform(images)  # a negative value blurs
        return images + self.texture * (sharpness * (images - blurred) + noise * noise_strength)

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return `input_shape`, which the layer preserves."""
        return input_shape


def build_augmentation() -> keras.Layer:
    """Build the augmentation from the notebook's parameters."""
    return RandomAcquisition(smallest_crop, tone, texture)


# %%
keras.utils.set_random_seed(0)
example_batch = examples[[0, 0, 0, -1, -1, -1], ..., None].astype("float32")
augmented_batch = build_augmentation()(example_batch)
caption = "Compare the three copies of each image: framing, exposure and sharpness differ, but the label does not."
plots.image_grid(augmented_batch).titled("augmented", "One image of each class, augmented three times", caption)

# %% [markdown]
# ### A hard validation set
#
# Ordinary validation images have the same shortcuts as the training images, so most recipes score alike on them.
# The *hard validation set* has four randomly perturbed copies of each. The perturbation is implemented independently of
# the augmentation, and adds JPEG compression, which training does not use. This set was fixed before any recipes were
# compared, and it selects the recipe.
#
# It also selects each run's *decision threshold*, the probability from which the prediction is pneumonia. We take the
# highest threshold with 97% *sensitivity* (the recall of pneumonia), which maximizes *specificity* (the recall of
# normal images) under that constraint.

# %% tags=["definition"]
from PIL import Image, ImageFilter

from pneumo_keras.training import Run


def perturb_image(pixels: np.ndarray) -> np.ndarray:
    """Randomize the crop, aspect ratio, sharpness, gamma and JPEG quality of one grayscale image, with Pillow."""
    size = len(pixels)
    image = Image.fromarray(pixels.astype("uint8"))

    area = np.random.uniform(0.5, 1)
    aspect_ratio = math.exp(np.random.uniform(-0.3, 0.3))
    width = size * min(1, math.sqrt(area * aspect_ratio))
    height = size * min(1, math.sqrt(area * (1 / aspect_ratio)))
    left = np.random.uniform(0, size - width)
    top = np.random.uniform(0, size - height)
    image = image.resize((size, size), Image.Resampling.BICUBIC, (left, top, left + width, top + height))

    sharpness = np.random.uniform(-1, 1)
    radius = 1.5 * size / 224
    if sharpness < 0:
        image = image.filter(ImageFilter.GaussianBlur(-sharpness * radius))
    else:
        image = image.filter(ImageFilter.UnsharpMask(radius, int(sharpness * 150), 0))

    gamma = math.exp(np.random.uniform(-0.45, 0.45))
    image = image.point(lambda level: round(255 * (level / 255) ** gamma))

    jpeg_file = io.BytesIO()
    image.save(jpeg_file, "JPEG", quality=round(np.random.uniform(40, 95)))
    return np.asarray(Image.open(jpeg_file))


def perturb_images(images: np.ndarray) -> np.ndarray:
    """Perturb each image in a batch of shape (images, size, size, channels)."""
    return np.stack([perturb_image(image[..., 0]) for image in images])


def predict_hard_validation(run: Run) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels and probabilities of four perturbed copies of each validation image."""
    images = run.get_images("validation")
    probabilities = [run.predict_probabilities(images, perturb_images, copy_index) for copy_index in range(4)]
    return np.tile(images.manifest.label, len(probabilities)), np.concatenate(probabilities)


def select_threshold(run: Run) -> float:
    """Return the highest threshold with 97% sensitivity on the hard validation set."""
    labels, probabilities = predict_hard_validation(run)
    return float(np.quantile(probabilities[labels == 1], 0.03, method="lower"))


# %%
caption = "The hard validation set consists of such copies. A model that depends on framing or sharpness fails on them."
plots.image_grid(perturb_images(example_batch)).titled("perturbed", "The same images, perturbed three times", caption)

# %% [markdown]
# ### Hyperparameter search
#
# We trained each recipe below on the Kermany dataset (`benchmarks/search.py`), and scored it on the hard validation
# set. The criterion is the *AUC*: the probability that a random pneumonia image scores higher than a random normal one.
# Each row lists its differences from the initial recipe, and gives means over the seeds. The rows without pretraining,
# random exposure or random sharpness form an *ablation study*, which measures each component's contribution. For a
# given seed, all recipes have the same validation images.

# %%
HYPERPARAMETER_LABELS = {
    "smallest_crop": "smallest crop",
    "tone": "random exposure",
    "texture": "random sharpness",
    "standardise": "standardization",
    "average_weights": "weight averaging",
    "pretrained": "pretraining",
}

search_results = pd.read_csv(report.study.paper_directory / "search.csv")
hyperparameters = search_results.loc[:, :"pretrained"]


def describe_recipe(settings: pd.Series) -> str:
    """List the hyperparameters that differ from those of the search's first row."""
    changes = []
    for name, value in settings[settings != hyperparameters.iloc[0]].items():
        label = HYPERPARAMETER_LABELS.get(name, name.replace("_", " "))
        if not value:
            changes.append(f"no {label}")
        elif hyperparameters[name].dtype == bool:
            changes.append(label)
        else:
            changes.append(f"{label} {value:g}")
    return ", ".join(changes) or "initial recipe"


search_results["Recipe"] = hyperparameters.apply(describe_recipe, axis=1)
runs_by_recipe = search_results.groupby("Recipe")
recipe_scores = pd.DataFrame(
    {
        "seeds": runs_by_recipe.size(),
        "Ordinary AUC": runs_by_recipe.validation_auc.mean(),
        "Hard AUC": runs_by_recipe.hard_auc.mean(),
        "Hard AUC, worst seed": runs_by_recipe.hard_auc.min(),
        "Hard AUC, best seed": runs_by_recipe.hard_auc.max(),
    }
)
# A fourth decimal separates the best recipes.
format_table(recipe_scores.sort_values("Hard AUC", ascending=False), ".4f")

# %% [markdown]
# Smaller images with a frozen first stage make a cheaper recipe. For those runs we also tried *test-time augmentation*:
# averaging each image's probability with that of a flipped crop. It doubles inference time.

# %%
averaged_runs = search_results.dropna(subset="hard_auc_averaged")
averaged_labels = {"hard_auc": "Hard AUC", "hard_auc_averaged": "With test-time augmentation"}
averaged_table = averaged_runs.set_index("seed")[list(averaged_labels)].rename(columns=averaged_labels)
averaged_table["Training (minutes)"] = averaged_runs.training_seconds.to_numpy() / 60
format_table(averaged_table, dict.fromkeys(averaged_labels.values(), ".4f") | {"Training (minutes)": ".1f"})

# %% [markdown]
# ### Training
#
# The learning rate has a linear *warmup* over the first quarter of the run, and then a cosine decay to zero. We keep
# the last epoch, so there is no early stopping to tune.

# %% tags=["definition"]
from pneumo_keras.training import Job, Recipe


def build_optimizer(step_count: int) -> keras.optimizers.Optimizer:
    """Build AdamW with a learning-rate schedule that spans `step_count` steps."""
    warmup_steps = step_count // 4
    schedule = keras.optimizers.schedules.CosineDecay(
        initial_learning_rate=learning_rate / 25,
        decay_steps=step_count - warmup_steps,
        warmup_target=learning_rate,
        warmup_steps=warmup_steps,
    )
    ema_momentum = 1 - 1 / max(1, warmup_steps)
    return keras.optimizers.AdamW(schedule, weight_decay=0.05, use_ema=average_weights, ema_momentum=ema_momentum)


def make_job(dataset: Dataset, split: Split) -> Job:
    """Return the job that trains the model on `split`."""
    recipe = Recipe(
        optimizer=build_optimizer,
        loss=keras.losses.BinaryCrossentropy(label_smoothing=label_smoothing),
        epochs=epochs or (4 if is_short_run else 24),
        batch_size=batch_size,
        class_weights=True,
        augmentation=build_augmentation,
        threshold=select_threshold,
    )
    return Job("robust-cnn", build_model, recipe, dataset, split)


def make_jobs(dataset: Dataset) -> list[Job]:
    """Return a job for each seed on the main and grouped splits, and for seed 0 on the random split."""
    splits = [make_split(dataset, dataset.main_split, seed) for seed in seeds]
    if compare_splits and dataset.main_split != "grouped":
        splits += [make_split(dataset, "grouped", seed) for seed in seeds]
    if compare_splits and 0 in seeds:
        splits.append(make_split(dataset, "random", 0))
    return [make_job(dataset, split) for split in splits]


# %% [markdown]
# Each *run* trains one model on one split with one *seed*, which fixes its random numbers. The table lists the runs.

# %%
records = report.train(make_jobs(dataset))
run_table = records.models[["split", "seed", "trained_on"]].rename(columns={"trained_on": "Device and backend"})
run_table["Training (minutes)"] = records.models.training_seconds / 60
format_table(run_table.sort_values(["split", "seed"]), ".1f")

# %%
Markdown(report.study.assumptions)

# %% [markdown]
# ## Results
#
# ### Learning curves

# %%
main_split = dataset.main_split
caption = "Each line is one run, on logarithmic axes. Only the training images are augmented, so they are harder."
figure = plots.learning_curves(records.select("history", split=main_split), mark_best=False)
figure.titled("learning-curves", f"Learning curves on the {main_split} split", caption)

# %% [markdown]
# ### Verdicts
#
# A goal is met if the mean over the seeds meets it. The metrics include every test image, even those that the shipped
# model would reject. The goals on rejection are explained under Out-of-distribution detection.

# %%
import json
from importlib.resources import files

shipped_metadata = json.loads((files("pneumo_keras") / "bundles/robust-cnn/bundle.json").read_bytes())
ood_results = pd.read_csv(report.study.paper_directory / "scope.csv", index_col="images")
rejection_rates = ood_results.declined
is_corrupted = ood_results.index.str.startswith("test images") & (ood_results.should_be == "declined")

two_core_runs = records.models[records.models.trained_on.str.startswith("2 CPU cores")]
training_minutes = "No run was trained on two CPU cores."
if len(two_core_runs):
    training_minutes = two_core_runs.training_seconds.max() / 60

measured = {
    "Training takes under 40 minutes on two CPU cores": training_minutes,
    "The shipped model's file is under 5 MB": shipped_metadata["bytes"]["model.onnx"] / 1e6,
    "The shipped model rejects under 3% of the official test images": rejection_rates.filter(like="official").max(),
    "The shipped model rejects over 99% of a mostly adult NIH sample": rejection_rates["NIH sample, mostly adults"],
    "The shipped model rejects over 98% of adults from an unseen hospital": rejection_rates[
        "Hannover, a hospital never seen"
    ],
    "The shipped model rejects over 97% of each type of corrupted image": rejection_rates[is_corrupted].min(),
    "Each benign transform keeps over 97% of the shipped model's predictions": ood_results.same_answer.min(),
}
report.judge(measured)

# %% [markdown]
# ### Variation between seeds
#
# The table gives each run's test scores at its own decision threshold, and its accuracy at the usual threshold of 0.5.

# %%
test_predictions = records.select("predictions", subset="test", split=main_split)
seed_scores = score_groups(test_predictions, "seed", *HEADLINE_METRICS).set_index("seed")
seed_scores["threshold"] = records.select("models", split=main_split).set_index("seed").threshold
is_correct_at_half = (test_predictions.probability >= 0.5) == test_predictions.label
seed_scores["Accuracy at 0.5"] = is_correct_at_half.groupby(test_predictions.seed).mean()
format_table(seed_scores, {"Accuracy at 0.5": ".1%"})

# %%
Markdown(
    f"The shipped model stores its weights in {shipped_metadata['weight_bits']} bits, and has an accuracy of "
    f"{shipped_metadata['scores']['test']['accuracy']:.1%} on the official test set."
)

# %%
first_runs = list(test_predictions.groupby("seed"))[:4]
caption = "Rows are true classes and columns are predictions, so the upper right cell counts false positives."
figure = plots.confusion_matrices({f"Seed {seed}": rows for seed, rows in first_runs})
figure.titled("confusion", "Test confusion matrices of the first seeds", caption)

# %%
caption = (
    "Each line is one run. A better ranking bends the ROC curve to the upper left, and the precision-recall curve to "
    "the upper right. Probabilities are calibrated if the third curve follows the diagonal."
)
plots.score_curves(test_predictions).titled("curves", "Test curves at every threshold", caption)

# %% [markdown]
# After the recipe was selected, two others were also scored on the official test set, for comparison only. The table
# gives means over three seeds.

# %%
tested_runs = search_results.dropna(subset="test_auc")
test_columns = [f"test_{metric}" for metric in HEADLINE_METRICS]
tested_scores = tested_runs.groupby("Recipe")[test_columns].mean()
format_table(tested_scores.set_axis(HEADLINE_METRICS, axis=1))

# %% [markdown]
# ### Other splits
#
# Each cell gives the mean over the seeds and, with at least five, the 95% *prediction interval*: the range in which a
# rerun with another seed is expected.

# %%
format_table(interval_table(records.select("predictions", subset="test"), ["split"]))

# %% [markdown]
# ### Out-of-distribution detection
#
# A classifier outputs a confident probability for any input, so the shipped model adds *out-of-distribution (OOD)
# detection*. It trims any uniform border, and then rejects an image if:
#
# - the image is too small, or has colored regions;
# - a logistic regression classifies it as corrupted, or as an adult's radiograph;
# - or its features are far from those of the training images.
#
# The regression was fitted to corrupted copies of training images and to other NIH patients, and the OOD thresholds
# were set on validation images. None of the images in the table was used for either. The table's corruptions are of the
# types that the regression was fitted to, so other types may be accepted more often. The cost of OOD detection is the
# fraction of valid images that it rejects. A *benign transform*, such as adding a border, should change no prediction.
# The NIH sample comes from the ChestX-ray14 dataset, and the Hannover images from a German hospital's COVID-19
# patients.

# %%
ood_table = pd.DataFrame(
    {
        "Should be": ood_results.should_be.map({"answered": "accepted", "declined": "rejected"}),
        "Count": ood_results["count"],
        "Rejected": ood_results.declined,
        "Same prediction": ood_results.same_answer,
    }
)
format_table(ood_table.rename_axis("Images"), ".1%")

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
#
# Augmentation makes a model invariant only to the differences that we thought of. The other splits test it on more
# children from the same hospital, and only external images test it on other equipment, patients and labelling rules. An
# AUC near 0.5 there means that the model ranks those images no better than chance, and no threshold can repair that.

# %%
mean_scores = seed_scores.mean()
headline = f"Our own model has a mean accuracy of {mean_scores.accuracy:.1%} on the {main_split} split."
seed_count = len(seed_scores)
seed_text = "one seed" if seed_count == 1 else f"{seed_count} seeds"
inputs = " on a resized copy of the images" if report.is_resized else ""

sentences = [
    "We fine-tuned a small pretrained network to be invariant to framing, exposure and sharpness, and trained it"
    f"{inputs} with {seed_text}.",
    f"On the {main_split} split, it detects {mean_scores.sensitivity:.1%} of the pneumonia images, and classifies "
    f"{1 - mean_scores.specificity:.1%} of the normal ones as pneumonia.",
]
if len(external_predictions):
    external_auc = score_groups(external_predictions, "seed", "auc").auc.mean()
    sentences.append(f"Its mean AUC is {external_auc:.3f} on the external data: {report.external_name}.")
sentences.append(
    "Its initial recipe came from prototypes that were scored on the official test set; all later model selection used "
    "validation images."
)
report.conclude(" ".join(sentences), headline)
report.save()

# %% [markdown]
# ### Limitations
#
# The official test set is not entirely held out, so its score may be optimistic. We tuned this recipe and not the
# papers', so it has an advantage in any comparison with them. The shipped model learned from one hospital's children,
# and its OOD detector can also reject children from elsewhere. It is not a diagnostic tool.
#
# ### Takeaways
#
# - A validation set on which every recipe scores almost perfectly cannot rank them. Make it harder before you compare.
# - Augmentation specifies what a model must be invariant to. Design it around the shortcuts that you suspect.
# - Generalizing to one hospital's test set says nothing about another hospital, or about adults.

# %% [markdown] tags=["not-in-reports"]
# ## Exercises
#
# 1. From `records.predictions`, find the first seed's highest threshold with at least 99% sensitivity on its validation
#    set. How does it change the specificity on the test set?
# 2. With `data` set, average the first run's test probabilities with those of the horizontally flipped images. How many
#    predictions change?
