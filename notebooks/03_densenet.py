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
# # Is a linear classifier on a frozen DenseNet enough?
#
# Bundea and Danciu use *transfer learning*: they freeze three DenseNets that were pretrained on ImageNet's photographs,
# train a single output unit on each, and find about the same accuracy at every depth. We rerun their tables and their
# comparison of learning rates. Then we measure the effect of the settings that the paper leaves open, and of the split.

# %% [markdown] tags=["not-in-reports"]
# **You will learn** to train a classifier on a frozen network, and to test a claim when some of its hyperparameters are
# unknown.
#
# **By default this notebook shows recorded runs on the real images**, and downloads nothing. To train, set `data` to
# the Kermany directory or to "demo". Each backbone's features are cached once, which takes longer than any run. The
# Training section gives the recorded time of the runs themselves.

# %% tags=["parameters"]
data: str = "recorded"  # or a directory, an archive, a label table, or "demo"
columns: dict = None  # the label table's column names, such as {"patient": "MRN"}
output_directory: str = None  # also write the records to this directory, as `pneumo reproduce --out` does
external: str = None  # labelled images from another hospital
seeds: list[int] = [0]  # the seeds to train; recorded results show all recorded seeds
quick: bool = False
depths: list[int] = None  # stated: 121, 169 and 201. A demo or quick run uses 121
epochs: int = None  # stated: 50. A demo or quick run uses 10
image_size: int = None  # stated: 224. A demo or quick run uses 48
learning_rate: float = 1e-3  # stated
batch_size: int = 32  # assumed
momentum: float = 0.0  # assumed
compare_settings: bool = True  # also train with other learning rates, batch sizes and momentum values
setting_seeds: int = 1  # seeds 0 to setting_seeds - 1 train with the other batch sizes and momentum values
compare_splits: bool = True  # also train on the official and grouped splits

# %% tags=["definition"]
from dataclasses import replace
from functools import cache, partial
from itertools import product

import numpy as np
import pandas as pd
from IPython.display import Markdown, display

from pneumo_keras.data import Dataset, available_splits, load_dataset, make_split
from pneumo_keras.evaluation import interval_table, plots, score_groups
from pneumo_keras.studies import Report, find_current_study, format_table, validate_parameters

validate_parameters("densenet", globals(), epochs=1, image_size=32, learning_rate=0)
dataset = load_dataset(data, columns)
is_short_run = quick or dataset.is_demo
input_size = image_size or (48 if is_short_run else 224)
if depths is None:
    depths = [121] if is_short_run else [121, 169, 201]

# %%
report = Report("densenet", dataset, quick, external=external)
report.require(dataset.is_kermany, "These images are not the whole Kermany set")

# %% [markdown]
# ## Claims
#
# The headline claim is the accuracy of DenseNet121 on a random 10% of the images. The paper also gives each network's
# size (its Table 1), test metrics (Table 2) and learning curves (Table 3).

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
# In a DenseNet, each layer takes the outputs of all earlier layers in its block as input. The *backbone*, the network
# without its ImageNet classifier, is *frozen*: its weights are not updated. Only the *head* is trained, and that is a
# logistic regression on the backbone's pooled features.
#
# A demo downloads nothing and uses random weights. On real images, a depth whose pretrained weights cannot be
# downloaded is skipped, and its claims are not tested. In the table of layers, `Functional` is the backbone.

# %% tags=["definition"]
import keras
from keras import layers

from pneumo_keras.training import filter_available_backbones, load_backbone, select_weights

load_frozen_backbone = cache(load_backbone)  # its weights never change, so all runs can share one instance


def build_model(backbone_name: str) -> keras.Model:
    """Build a logistic regression on the pooled features of a frozen backbone."""
    inputs = keras.Input((input_size, input_size, 3))
    x = layers.Rescaling(1 / 127.5, offset=-1)(inputs)  # stated: normalized with mean 0.5 and standard deviation 0.5
    x = load_frozen_backbone(backbone_name, input_size, weights=select_weights(dataset))(x)
    x = layers.GlobalAveragePooling2D()(x)
    outputs = layers.Dense(1, activation="sigmoid")(x)
    return keras.Model(inputs, outputs)


# %% tags=["definition"]
requested_backbones = [f"densenet{depth}" for depth in dict.fromkeys(depths)]
available_backbones = requested_backbones
if select_weights(dataset) == "imagenet":
    available_backbones = filter_available_backbones(requested_backbones)

# %%
layer_rows = [
    [type(layer).__name__, " x ".join(map(str, layer.output.shape[1:])), layer.count_params()]
    for layer in build_model(available_backbones[0]).layers
]
format_table(pd.DataFrame(layer_rows, columns=["Layer", "Output shape", "Parameters"]))

# %% [markdown]
# ### Data augmentation
#
# The paper flips each image at random, vertically and horizontally. That gives exactly four *views* of an image. We
# compute their features once, cache them on disk, and sample one of the four in each epoch. The experiment is the same,
# and the backbone runs four times per image instead of fifty.

# %% tags=["definition"]
FLIP_AXES = {"vertical flip": 1, "horizontal flip": 2, "both flips": (1, 2)}  # stated


def flip_images(images: np.ndarray, axes: int | tuple[int, int]) -> np.ndarray:
    """Flip a batch of shape (images, height, width, ...) along `axes`."""
    return np.flip(images, axes)


# %%
flipped_examples = [flip_images(examples[:1], axes) for axes in FLIP_AXES.values()]
figure = plots.image_grid(np.concatenate([examples[:1], *flipped_examples]), ["original", *FLIP_AXES])
figure.titled("augmented", "The four views of the first image", "Each epoch trains on one of these, chosen at random.")

# %% [markdown]
# ### Training
#
# Besides the paper's recipe we train *variations*: other learning rates, and every combination of the usual values of
# momentum and batch size, which the paper does not state. That *grid* is fixed with the claims, in `claims.toml`.

# %% tags=["definition"]
from pneumo_keras.training import Job, Recipe

GRID = find_current_study("densenet").grid
SETTING_LABELS = {"learning_rate": "learning rate", "momentum": "momentum", "batch_size": "batch"}


def make_recipe(**overrides: float) -> Recipe:
    """Return the paper's training settings, with any `overrides` of the learning rate, momentum or batch size."""
    settings = {"learning_rate": learning_rate, "momentum": momentum, "batch_size": batch_size} | overrides
    flips = [partial(flip_images, axes=axes) for axes in FLIP_AXES.values()]
    return Recipe(
        optimizer=keras.optimizers.SGD(settings["learning_rate"], settings["momentum"]),  # stated
        loss="binary_crossentropy",  # stated
        epochs=epochs or (10 if is_short_run else 50),
        batch_size=settings["batch_size"],
        resize="antialiased",  # as torchvision's Resize does
        views=[None, *flips],  # None is the original image
    )


def list_grid_overrides() -> list[dict[str, float]]:
    """Return, for each other point of the grid, the settings that differ from the assumed ones."""
    assumed = {"momentum": momentum, "batch_size": batch_size}
    grid_overrides = []
    for values in product(*GRID.values()):
        overrides = {name: value for name, value in zip(GRID, values, strict=True) if value != assumed[name]}
        is_skipped = is_short_run and "batch_size" in overrides
        if overrides and not is_skipped:
            grid_overrides.append(overrides)
    return grid_overrides


def list_variations(job: Job) -> list[dict[str, float]]:
    """Return the overrides of each variation of `job`."""
    is_first_run = job.name == available_backbones[0] and job.split.seed == 0
    if job.split.name == "official" and is_first_run and not is_short_run:
        return [overrides for overrides in list_grid_overrides() if len(overrides) == 1]
    if job.split.name != "random" or job.split.seed >= setting_seeds:
        return []
    if not is_first_run:
        return list_grid_overrides()
    other_rates = [1e-2] if is_short_run else [1e-4, 1e-2, 1e-1]
    return [{"learning_rate": rate} for rate in other_rates] + list_grid_overrides()


def make_variation_job(job: Job, overrides: dict[str, float]) -> Job:
    """Return a copy of `job` with other settings, and a name such as "densenet121, batch 8"."""
    suffixes = [f"{SETTING_LABELS[name]} {value:g}" for name, value in overrides.items()]
    return replace(
        job,
        name=", ".join([job.name, *suffixes]),
        recipe=make_recipe(**overrides),
        role="variation",
        settings={"varies": job.name} | overrides,
    )


def make_jobs(dataset: Dataset) -> list[Job]:
    """Return a job for each backbone, split and seed, followed by their variations."""
    split_names = available_splits(dataset, first="random") if compare_splits else ["random"]
    splits = [make_split(dataset, split_name, seed) for split_name in split_names for seed in seeds]
    jobs = []
    for backbone_name in available_backbones:
        model_builder = partial(build_model, backbone_name)
        jobs += [Job(backbone_name, model_builder, make_recipe(), dataset, split) for split in splits]
    if not compare_settings:
        return jobs
    return jobs + [make_variation_job(job, overrides) for job in jobs for overrides in list_variations(job)]


# %% [markdown]
# Each *run* trains one model on one split with one *seed*, which fixes its random numbers. The table counts the runs on
# each split, and adds up their training times, which exclude caching the features.

# %%
records = report.train(make_jobs(dataset))
run_table = pd.crosstab(records.models.model, records.models.split).add_prefix("Runs, ")
run_table["Total training (minutes)"] = records.models.groupby("model").training_seconds.sum() / 60
format_table(run_table, ".1f")

# %%
Markdown(report.study.assumptions)

# %% [markdown]
# ## Results
#
# ### Network size
#
# The paper's Table 1 gives each network's size. As in PyTorch, the parameter count excludes the moving statistics of
# batch normalization. *Dense blocks* lists the number of layers in each block.


# %%
def measure_model_size(backbone_name: str) -> dict[str, object]:
    """Count the layers and parameters of a backbone with its head."""
    weights = select_weights(dataset) if backbone_name in available_backbones else None
    backbone = load_frozen_backbone(backbone_name, input_size, weights=weights)
    convolution_names = pd.Series([layer.name for layer in backbone.layers if isinstance(layer, layers.Conv2D)])
    block_names = convolution_names.str.extract(r"(denseblock\d).*conv2", expand=False)
    block_lengths = block_names.value_counts().sort_index()
    learned_weights = [weight for weight in backbone.weights if not weight.name.startswith("moving")]
    parameter_count = sum(int(np.prod(weight.shape)) for weight in learned_weights)
    parameters_per_output = backbone.output_shape[-1] + 1
    return {
        "model": backbone_name,
        "layers": len(convolution_names) + 1,
        "dense_blocks": "-".join(map(str, block_lengths)),
        "parameters": parameter_count + parameters_per_output,
        "with_imagenet_classifier": parameter_count + 1000 * parameters_per_output,
    }


history = records.select("history", split="random", role="main")
trained_backbones = history.model.unique()
report.keep(sizes=pd.DataFrame([measure_model_size(name) for name in trained_backbones]))
size_labels = {
    "layers": "Layers",
    "dense_blocks": "Dense blocks",
    "parameters": "Parameters",
    "with_imagenet_classifier": "Parameters with the ImageNet classifier",
}
format_table(records.sizes.rename(columns=size_labels))

# %% [markdown]
# ### Test metrics
#
# The paper's Table 2 gives test metrics, and ours are means over the seeds. Pneumonia is the positive class. A class's
# *recall* is the fraction of its images that are classified correctly: *sensitivity* for pneumonia, and *specificity*
# for normal images. Its *precision* is the fraction of its predictions that are correct, and *F1* is the harmonic mean
# of the two. A *macro* metric is the mean over both classes.
#
# The *AUC* is the probability that a random positive image scores higher than a random normal one. Two of the paper's
# three AUCs equal the *balanced accuracy* (macro recall) of its own confusion matrices, which happens when the AUC is
# computed from predicted labels instead of probabilities. So we compare them with our balanced accuracy.

# %%
TABLE_2_LABELS = {
    "accuracy": "Accuracy",
    "precision_normal": "Normal precision",
    "specificity": "Normal recall (specificity)",
    "f1_normal": "Normal F1",
    "precision": "Pneumonia precision",
    "sensitivity": "Pneumonia recall (sensitivity)",
    "f1": "Pneumonia F1",
    "precision_macro": "Macro precision",
    "balanced_accuracy": "Macro recall (balanced accuracy)",
    "f1_macro": "Macro F1",
    "auc": "AUC, from probabilities",
}
test_predictions = records.select("predictions", subset="test", split="random", role="main")
run_scores = score_groups(test_predictions, ["model", "seed"], *TABLE_2_LABELS)
table_2 = run_scores.groupby("model")[list(TABLE_2_LABELS)].mean()
metric_table = table_2.map("{:.1%}".format).assign(auc=table_2.auc.map("{:.3f}".format))
format_table(metric_table.rename(columns=TABLE_2_LABELS).T.rename_axis("Metric"))

# %% [markdown]
# The paper's timings are for a GPU, so they cannot be compared with ours. Our training time covers only the head.
# *Latency* is the time to classify one decoded image on a CPU. Both are means over the runs on the random split.

# %%
main_runs = records.select("models", split="random", role="main")
timings = main_runs.groupby("model")[["training_seconds", "latency_ms"]].mean()
format_table(timings, ".1f")

# %%
first_seed = test_predictions.seed.min()
first_seed_predictions = test_predictions[test_predictions.seed == first_seed]
predictions_by_model = dict(list(first_seed_predictions.groupby("model")))
caption = "Rows are true classes and columns are predictions, so the upper right cell counts false positives."
figure = plots.confusion_matrices(predictions_by_model)
figure.titled("confusion", f"Test confusion matrices of seed {first_seed}", caption)

# %%
caption = (
    "Each line is one run. A better ranking bends the ROC curve to the upper left, and the precision-recall curve to "
    "the upper right. Probabilities are calibrated if the third curve follows the diagonal."
)
plots.score_curves(test_predictions).titled("curves", "Test curves on the random split", caption)

# %% [markdown]
# ### Learning curves
#
# The paper's Table 3 gives the learning curves at every tenth epoch.

# %%
caption = "Each line is one run, on logarithmic axes. A loss that is still falling at the last epoch has not converged."
figure = plots.learning_curves(history, mark_best=False)
figure.titled("learning-curves", "Learning curves on the random split", caption)

# %%
CURVE_NAMES = {
    "loss": "training loss",
    "val_loss": "validation loss",
    "accuracy": "training accuracy",
    "val_accuracy": "validation accuracy",
}
TABLE_3_EPOCHS = [10, 20, 30, 40, 50]


def format_claim_name(backbone_name: str, quantity: str) -> str:
    """Return a claim's name in claims.toml, such as "DenseNet121: layers"."""
    return f"{backbone_name.replace('densenet', 'DenseNet')}: {quantity}"


published_values = {claim.name: claim.value for claim in report.study.claims}
published_rows = []
for name, epoch in product(trained_backbones, TABLE_3_EPOCHS):
    row = {"model": name, "epoch": epoch}
    for curve in CURVE_NAMES.values():
        row[curve] = published_values[format_claim_name(name, f"{curve}, epoch {epoch}")]
    published_rows.append(row)
published_curves = pd.DataFrame(published_rows)
measured_curves = history.rename(columns=CURVE_NAMES)
figure = plots.learning_curve_comparison(measured_curves, published_curves)
caption = "Lines are the means of our seeds, and crosses are the published values. A cross on its line is a match."
figure.titled("table-3", "Our learning curves and the paper's Table 3", caption)

# %% [markdown]
# ### Other published models
#
# The paper's Table 4 compares DenseNet201 with other work. It does not say that those models had the same test set, so
# we do not rank the rows.

# %%
table_4 = pd.read_csv(report.study.paper_directory / "table-4.csv", index_col="model")
if "densenet201" in table_2.index:
    # The paper's "AUC" is a balanced accuracy.
    table_4_metrics = ["accuracy", "precision_macro", "balanced_accuracy", "f1_macro", "balanced_accuracy"]
    measured_row = table_2.loc["densenet201", table_4_metrics]
    table_4.loc["DenseNet201, our mean (AUC of predicted labels)"] = measured_row.to_numpy()
table_4_formats = dict.fromkeys(table_4, ".1%") | {"AUC": ".3f"}
format_table(table_4, table_4_formats)

# %% [markdown]
# ### The learning rate
#
# The paper says that a learning rate of 0.001 best balances accuracy and training time, and that higher ones were
# unstable. It gives no criterion for that balance, so the claim cannot be tested. The table shows the effect of each
# learning rate on one seed's *validation* loss.

# %%
first_backbone = trained_backbones[0]
random_split_history = records.select("history", split="random")
is_first_backbone = random_split_history.model == first_backbone
is_rate_variation = random_split_history.model.str.contains(SETTING_LABELS["learning_rate"])
is_first_seed = random_split_history.seed == first_seed

rate_history = random_split_history[(is_first_backbone | is_rate_variation) & is_first_seed]
losses_by_rate = rate_history.groupby(rate_history.learning_rate.round(8)).val_loss
largest_increases = losses_by_rate.agg(lambda losses: losses.diff().max()).clip(lower=0)
rate_table = pd.DataFrame(
    {"Final validation loss": losses_by_rate.last(), "Largest rise in one epoch": largest_increases}
)
format_table(rate_table.rename("{:g}".format).rename_axis("Learning rate"), ".3f")

# %%
caption = "Each line is one learning rate. Too low a rate converges slowly, and too high a rate gives a jagged curve."
figure = plots.learning_curves(rate_history, mark_best=False)
figure.titled("learning-rates", f"{first_backbone} at each learning rate", caption)

# %% [markdown]
# ### Batch size and momentum
#
# The paper states neither batch size nor momentum, and both determine how far stochastic gradient descent (SGD)
# converges in fifty epochs. Its training loss indicates what it used: we say that a setting *matches* if our mean
# training loss is within 0.02 of every value in Table 3. A model without a suffix has the assumed settings.

# %%
LOSS_TOLERANCE = 0.02

grid_history = random_split_history[~is_rate_variation]
measured_losses = grid_history.pivot_table(index="model", columns="epoch", values="loss", aggfunc="mean")
measured_losses = measured_losses.reindex(columns=TABLE_3_EPOCHS)
backbone_names = measured_losses.index.map(lambda name: name.partition(", ")[0])
published_losses = published_curves.pivot(index="model", columns="epoch", values="training loss")
loss_errors = measured_losses - published_losses.loc[backbone_names].to_numpy()
max_loss_errors = loss_errors.abs().max(axis=1, skipna=False)

all_test_predictions = records.select("predictions", subset="test", split="random")
run_accuracies = score_groups(all_test_predictions, ["model", "seed"], "accuracy")
grid_table = run_accuracies.groupby("model").accuracy.agg(seeds="size", accuracy="mean").loc[measured_losses.index]
grid_table["Largest loss difference"] = max_loss_errors
grid_table["Matches"] = (max_loss_errors.dropna() <= LOSS_TOLERANCE).map({True: "yes", False: "no"})
format_table(grid_table, {"accuracy": ".1%", "Largest loss difference": ".3f"})

# %% [markdown]
# ### Verdicts
#
# A claim is reproduced if it lies in the 95% *prediction interval* of at least five seeds: the range in which a rerun
# with another seed is expected. Each seed has its own test set. A claim is not reproduced only if the whole interval is
# worse than it at every point of the grid.

# %%
untrained_backbones = sorted({claim.model for claim in report.study.claims if claim.model} - set(trained_backbones))
missing_reasons = {name: f"These results have no run of {name}." for name in untrained_backbones}
for name in sorted(set(requested_backbones) - set(available_backbones) - set(trained_backbones)):
    missing_reasons[name] = f"The ImageNet weights of {name} could not be downloaded from Hugging Face."
measured = {claim.name: missing_reasons[claim.model] for claim in report.study.claims if claim.model in missing_reasons}

rate_sentences = [
    f"At {rate:g}, one seed's validation loss ends at {final_loss:.2f}, and rises by up to {increase:.2f} in an epoch."
    for rate, final_loss, increase in rate_table.fillna(0).itertuples()
]
measured["Best learning rate"] = " ".join(["The paper gives no criterion for this trade-off.", *rate_sentences])

test_labels = predictions_by_model[first_backbone].label
measured["Test images"] = len(test_labels)
measured["Normal test images"] = (test_labels == 0).sum()
measured["Pneumonia test images"] = (test_labels == 1).sum()

for name, size in records.sizes.set_index("model").iterrows():
    measured[format_claim_name(name, "layers")] = size.layers
    measured[format_claim_name(name, "parameters (millions)")] = size.parameters / 1e6
    measured[format_claim_name(name, "training time (s)")] = timings.training_seconds[name]
    measured[format_claim_name(name, "prediction time (s)")] = timings.latency_ms[name] / 1000

table_3_history = measured_curves[measured_curves.epoch.isin(TABLE_3_EPOCHS)]
table_3 = table_3_history.groupby(["model", "epoch"])[list(CURVE_NAMES.values())].mean()
for (name, epoch, curve), value in table_3.stack().items():
    measured[format_claim_name(name, f"{curve}, epoch {epoch}")] = value


# %%
def describe_matching_settings(max_errors: pd.Series) -> str:
    """Say which settings match the paper's training loss, given each one's largest difference from it."""
    max_errors = max_errors.dropna().rename(lambda name: name.partition(", ")[2] or "the assumed settings")
    matches = max_errors.index[max_errors <= LOSS_TOLERANCE]
    if len(matches):
        return f"The paper's training loss matches {' and '.join(matches)}."
    remark = "The paper's training loss matches no setting."
    if len(max_errors):
        remark += f" The closest ({max_errors.idxmin()}) differs by up to {max_errors.min():.3f}."
    return remark


remarks = {}
for name, max_errors in max_loss_errors.groupby(backbone_names):
    remarks[name] = describe_matching_settings(max_errors)
    if report.is_resized:
        remarks[name] += " Our images are a resized copy."
report.judge(measured, remarks)

# %% [markdown]
# ### Other splits
#
# If *data leakage*, the same patients in the training and test sets, inflated the score on the random split, `grouped`
# would score lower. If there is a *distribution shift* between the train and test directories, only `official` would.
# Each cell gives the mean over the seeds and, with at least five, the 95% prediction interval.

# %%
split_predictions = records.select("predictions", subset="test", role="main")
format_table(interval_table(split_predictions, ["model", "split"]))

# %% [markdown]
# The next table gives the first seed's test accuracy with each batch size and momentum. A blank was not run.

# %%
first_backbone_settings = grid_table[backbone_names == first_backbone]
grid_predictions = records.select("predictions", subset="test", seed=first_seed)
grid_predictions = grid_predictions[grid_predictions.model.isin(first_backbone_settings.index)]
grid_scores = score_groups(grid_predictions, ["model", "split"], "accuracy")
format_table(grid_scores.pivot(index="model", columns="split", values="accuracy").add_prefix("Accuracy, "), ".1%")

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
first_backbone_predictions = records.select("predictions", subset="test", model=first_backbone)
first_backbone_scores = score_groups(first_backbone_predictions, ["split", "seed"], "accuracy")
accuracy_by_split = first_backbone_scores.groupby("split").accuracy.mean()
grid_accuracies = first_backbone_settings.accuracy

headline_claim = next(claim for claim in report.study.claims if claim.headline)
verdict = records.findings.set_index("claim").verdict[headline_claim.name]
seed_count = first_backbone_settings.seeds[first_backbone]
seed_text = "one seed" if seed_count == 1 else f"{seed_count} seeds"
inputs = " on a resized copy of the images" if report.is_resized else ""

sentences = [
    f"Bundea and Danciu report an accuracy of {headline_claim.printed} for a linear classifier on a frozen "
    "DenseNet121, tested on a random 10% of the images.",
    f"We reran their recipe{inputs} with {seed_text}.",
    f"With the batch size and momentum that we assumed, {first_backbone} averages {accuracy_by_split['random']:.1%}.",
]
headline = f"With an assumed batch size and momentum, {first_backbone} averages {accuracy_by_split['random']:.1%}."
if len(grid_accuracies) > 1:
    accuracy_range = f"{grid_accuracies.min():.1%} to {grid_accuracies.max():.1%}"
    sentences.append(f"The paper states neither, and the usual choices that we ran give {accuracy_range}.")
    headline = f"The paper states no batch size or momentum, and with the usual ones we average {accuracy_range}."
sentences.append(f"The verdict is *{verdict}*.")
if "official" in accuracy_by_split:
    sentences.append(f"On the official test set, the assumed settings give {accuracy_by_split['official']:.1%}.")
if untrained_backbones:
    sentences.append(f"These results have no run of {' or '.join(untrained_backbones)}.")
report.conclude(" ".join(sentences), headline)
report.save()

# %%
accuracies_by_choice = {
    "batch size and momentum": grid_accuracies,
    "depth": table_2.accuracy,
    "split": accuracy_by_split,
}
effects = [
    f"The choice of {choice} moves the mean accuracy by up to {100 * np.ptp(accuracies):.1f} percentage points."
    for choice, accuracies in accuracies_by_choice.items()
    if len(accuracies) > 1
]
Markdown(" ".join(["A score can be repeated only as closely as its settings are known.", *effects]))

# %% [markdown]
# ### Limitations
#
# We have neither the authors' code nor their split, so our test images differ from theirs. They used PyTorch, where a
# frozen backbone's batch normalization can still adapt to radiographs, and ours cannot. The grid covers the usual batch
# sizes and momentum values, but the authors may have used others.
#
# ### Takeaways
#
# - With a frozen backbone, the experiment is a logistic regression, and its result depends on how far the optimizer
#   has converged.
# - Check what a published metric was computed from before you compare with it.
# - A hyperparameter that a paper omits can matter more than the architectures that it compares.

# %% [markdown] tags=["not-in-reports"]
# ## Exercises
#
# 1. Compute the AUC of the first run from its probabilities, and again from its predicted labels. Which other metric
#    does the second one equal, and why?
# 2. No radiograph is taken upside down. With `data` set, train the first job with the horizontal flip as its only
#    augmentation. Is the final validation loss lower?
