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
# # Can seven texture features diagnose pneumonia?
#
# Munera Romero and Gómez Consuegra extract seven features from each chest radiograph, and train a multilayer perceptron
# (MLP) with a few hidden neurons on 97 images. They report an accuracy close to that of deep networks. We reimplement
# their features, repeat their experiment many times, and then ask what the network has learned.

# %% [markdown] tags=["not-in-reports"]
# **You will learn** how selecting the best of several runs biases a score, and how a baseline that cannot see the
# disease reveals what a feature measures.
#
# **By default this notebook shows recorded results on the real images**, and downloads nothing. To run the experiment
# yourself, set `data` to the Kermany directory or to "demo". It takes about a minute, and **needs the original files**,
# because these features change when an image is resized.

# %% tags=["parameters"]
data: str = "recorded"  # or a directory, an archive, a label table, or "demo"
columns: dict = None  # the label table's column names, such as {"patient": "MRN"}
output_directory: str = None  # also write the records to this directory, as `pneumo reproduce --out` does
originals: str = None  # the full-size files, if `data` is a resized copy
seeds: list[int] = [0]  # the whole list seeds the random number generator
quick: bool = False
repeats: int = None  # repetitions of the paper's experiment: 50, or 5 in a demo or quick run

# %% tags=["definition"]
import numpy as np
import pandas as pd
from IPython.display import Markdown, display

from pneumo_keras.data import Dataset, load_dataset, texture
from pneumo_keras.evaluation import build_prediction_table, plots, score_groups
from pneumo_keras.messages import InputError
from pneumo_keras.studies import Report, format_table, validate_parameters

validate_parameters("texture-mlp", globals(), repeats=1)
dataset = load_dataset(originals) if originals else load_dataset(data, columns)
is_short_run = quick or dataset.is_demo
round_count = repeats or (5 if is_short_run else 50)

# %%
report = Report("texture-mlp", dataset, quick)
report.require(not dataset.is_resized, "This study needs the originals (--originals), and these images are resized")

# %% [markdown]
# ## Claims
#
# The headline claim is the accuracy of the paper's best network, which has four hidden neurons. The paper also gives
# the range of each feature (its Table 1), and compares seven network sizes (its Table 2).

# %%
Markdown(report.study.published)

# %% [markdown]
# ## Method and deviations
#
# In the code, `# stated` marks a setting that the paper gives, and `# assumed` one that we had to choose.
#
# ### The images
#
# We take the first images of each class in the test directory, and hold out the rest of that directory for later.
# Even re-encoding an image would change the digits that we want to match, so we verify the files' checksum.

# %% tags=["definition"]
IMAGE_COUNT_BY_LABEL = {0: 49, 1: 48}  # stated: 0 is normal, and 1 is pneumonia


def select_images(dataset: Dataset) -> pd.DataFrame:
    """Return the test directory's manifest rows, with a column `in_paper` that marks the paper's images."""
    images = dataset.manifest
    if dataset.has_official_split:
        images = images[images.folder == "test"]
    index_in_class = images.groupby("label").cumcount()
    in_paper = index_in_class < images.label.map(IMAGE_COUNT_BY_LABEL)
    if in_paper.sum() < 10:
        raise InputError(f"The number of images must be at least 10, not {in_paper.sum()}.")
    return images.assign(in_paper=in_paper)


# %%
import hashlib

PAPER_CHECKSUM = "8ee58ef119353f81cf371fca2811d0764147b33e595ea8c5b0a4a13cb7994e05"

images = select_images(dataset)
file_hashes = "".join(images.sha256[images.in_paper])
checksum = hashlib.sha256(file_hashes.encode()).hexdigest()
report.require(checksum == PAPER_CHECKSUM, "These are not the paper's files, byte for byte")
image_sets = images.in_paper.map({True: "Used as the paper's", False: "Held out"}).rename("Images")
format_table(pd.crosstab(image_sets, images.kind.str.capitalize()))

# %%
examples = report.examples(224)
caption = "Air is dark, and bone and fluid are bright, so pneumonia brightens parts of the lungs."
plots.image_grid(examples).titled("examples", report.examples_caption, caption)

# %% [markdown]
# ### The features
#
# Three features summarize the gray levels: mean, standard deviation and entropy. The other four should come from a
# *gray-level co-occurrence matrix* (GLCM), which counts how often each pair of gray levels occurs in adjacent pixels.
# A smooth image has its counts near the diagonal, which gives low contrast and high homogeneity. The table is the GLCM
# of the first image above, in 8 gray levels: a row is a pixel's level, and a column is its right neighbor's.

# %%
glcm = texture.compute_cooccurrence_matrix(examples[0])
format_table(pd.DataFrame(glcm).rename(columns=str).rename_axis("Level"), ",.0f")

# %% [markdown]
# We compute those four features in two ways: from the GLCM, as the paper describes, and from **the image itself**, as
# MATLAB does if `graycoprops` is called without `graycomatrix`. Under Results, we compare both with the paper's
# Table 1. The last two feature sets are baselines for our held-out evaluation.

# %% tags=["definition"]
FEATURE_SETS = {
    "as computed": [*texture.STATISTICS, *(f"image_{name}" for name in texture.PROPERTIES)],
    "as described": [*texture.STATISTICS, *(f"glcm_{name}" for name in texture.PROPERTIES)],
    "size only": ["width", "height"],
    "LBP": [f"lbp_{pattern}" for pattern in range(10)],
}

# %% [markdown]
# ### The model
#
# The network has one hidden layer. Its input is a feature vector, so there is no image augmentation.

# %% tags=["definition"]
import keras
from keras import layers


def build_model(feature_count: int, neuron_count: int) -> keras.Model:
    """Build the MLP in float64, because the optimizer takes small differences of gradients."""
    inputs = keras.Input((feature_count,), dtype="float64")
    hidden = layers.Dense(neuron_count, activation="tanh", dtype="float64")(inputs)  # stated
    outputs = layers.Dense(1, activation="sigmoid", dtype="float64")(hidden)  # stated
    return keras.Model(inputs, outputs)


# %%
layer_rows = [
    [type(layer).__name__, " x ".join(map(str, layer.output.shape[1:])), layer.count_params()]
    for layer in build_model(feature_count=7, neuron_count=4).layers
]
format_table(pd.DataFrame(layer_rows, columns=["Layer", "Output shape", "Parameters"]))

# %% [markdown]
# ### Training
#
# The optimizer is *scaled conjugate gradient* (SCG). It computes the gradient on the whole training set, estimates the
# curvature along its search direction, and steps to the minimum of that parabola, so it has no learning rate. The loss
# is the mean squared error (MSE). Each run has its own random split, and stops early when the validation loss stops
# falling.

# %% tags=["definition"]
from sklearn.preprocessing import MinMaxScaler

from pneumo_keras.training import scg

SUBSETS = np.array(["train", "validation", "test"])
TRAIN, VALIDATION, TEST = range(3)  # indices into SUBSETS


def train_networks(
    inputs: np.ndarray, labels: np.ndarray, neuron_count: int, run_count: int, seeds: list[int]
) -> tuple[scg.TrainedNetworks, np.ndarray]:
    """Train `run_count` networks. Return them and their splits: indices into SUBSETS, of shape (runs, images)."""
    rng = np.random.RandomState([*seeds, neuron_count])
    held_out_count = max(1, round(0.15 * len(labels)))  # stated: 70/15/15
    train_count = len(labels) - 2 * held_out_count
    ordered_split = np.repeat([TRAIN, VALIDATION, TEST], [train_count, held_out_count, held_out_count])
    splits = np.array([rng.permutation(ordered_split) for _ in range(run_count)])
    model = build_model(inputs.shape[1], neuron_count)
    initial_weights = np.array([scg.initialize_nguyen_widrow(model, rng) for _ in range(run_count)])  # assumed
    return scg.train_scg(model, initial_weights, inputs, labels, splits), splits


def scale_features(features: pd.DataFrame, feature_names: list[str]) -> np.ndarray:
    """Scale each feature so that it spans -1 to 1 over the paper's images."""
    scaler = MinMaxScaler((-1, 1))  # assumed
    scaler.fit(features.loc[features.in_paper, feature_names])
    return scaler.transform(features[feature_names])


# %% [markdown]
# The paper trains five networks of each size, and its counts imply that the best is scored on **all** the images. We
# repeat that procedure to test the claim. It does not estimate accuracy on new patients: 70% of those images are
# training images, and the rest take part in model selection, so the score is biased upward. We call one repetition of
# the whole experiment a *round*, and run many rounds to measure how much its result varies with the seed.

# %% tags=["definition"]
NEURON_COUNTS = range(3, 10)  # stated
RUNS_PER_ROUND = 5  # stated
REPORTED_NEURON_COUNTS = (3, 4, 6)  # the paper has confusion matrices for these


def sweep_neuron_counts(features: pd.DataFrame, seeds: list[int]) -> tuple[pd.DataFrame, dict]:
    """Return a table with one row per network, and the networks, splits and probabilities by neuron count."""
    inputs = scale_features(features, FEATURE_SETS["as computed"])[features.in_paper]
    labels = features.label[features.in_paper].to_numpy()
    run_count = round_count * RUNS_PER_ROUND
    tables = []
    results_by_neuron_count = {}
    for neuron_count in NEURON_COUNTS:
        networks, splits = train_networks(inputs, labels, neuron_count, run_count, seeds)
        probabilities = networks.predict(inputs)
        results_by_neuron_count[neuron_count] = networks, splits, probabilities
        squared_errors = (probabilities - labels) ** 2
        is_correct = (probabilities >= 0.5) == labels
        table = {
            "neurons": neuron_count,
            "run": range(run_count),
            "round": np.arange(run_count) // RUNS_PER_ROUND,
            "MSE": squared_errors.mean(axis=1, where=splits == TRAIN),
            "validation_MSE": squared_errors.mean(axis=1, where=splits == VALIDATION),
            "accuracy": is_correct.mean(axis=1),
            "test_accuracy": is_correct.mean(axis=1, where=splits == TEST),
            "epochs": networks.epochs,
            "seconds": networks.seconds / run_count,
        }
        tables.append(pd.DataFrame(table))
    return pd.concat(tables, ignore_index=True), results_by_neuron_count


def select_best_networks(network_table: pd.DataFrame) -> pd.DataFrame:
    """Return each round's most accurate network, overall and for each of REPORTED_NEURON_COUNTS."""
    candidates_by_name = {"best of all": network_table}
    for neuron_count in REPORTED_NEURON_COUNTS:
        candidates_by_name[f"best with {neuron_count} neurons"] = network_table[network_table.neurons == neuron_count]
    selections = []
    for name, candidates in candidates_by_name.items():
        best_indices = candidates.groupby("round").accuracy.idxmax()
        selections.append(candidates.loc[best_indices].assign(model=name))
    return pd.concat(selections)


def run_published_procedure(features: pd.DataFrame, seeds: list[int]) -> dict[str, pd.DataFrame]:
    """Return the table of all networks, and the predictions, costs and loss curves of the selected ones."""
    network_table, results_by_neuron_count = sweep_neuron_counts(features, seeds)
    paper_images = features[features.in_paper]
    predictions, models, loss_curves = [], [], []
    for best in select_best_networks(network_table).itertuples():
        networks, splits, probabilities = results_by_neuron_count[best.neurons]
        run_key = {"model": best.model, "split": "paper", "seed": best.round}
        subsets = SUBSETS[splits[best.run]]
        predictions.append(build_prediction_table(paper_images, probabilities[best.run], subset=subsets, **run_key))
        models.append(run_key | {"parameters": networks.model.count_params(), "training_seconds": best.seconds})
        if best.round == 0:
            losses = pd.DataFrame(networks.errors[best.run], columns=SUBSETS).dropna()
            loss_curves.append(losses.reset_index(names="epoch").assign(**run_key))
    return {
        "networks": network_table,
        "predictions": pd.concat(predictions),
        "models": pd.DataFrame(models),
        "errors": pd.concat(loss_curves),
    }


# %% [markdown]
# Our own *held-out evaluation* has no model selection. We train the paper's 4-neuron network on many random splits, and
# score each network only on its test images. Every feature set gets the same splits. The first ten networks are also
# scored on the rest of the test directory.


# %% tags=["definition"]
def run_held_out_evaluation(features: pd.DataFrame, seeds: list[int]) -> dict[str, pd.DataFrame]:
    """Return the held-out predictions and the costs of 4-neuron networks on each feature set."""
    in_paper = features.in_paper.to_numpy()
    paper_images = features[in_paper]
    other_images = features[~in_paper]
    run_count = 2 * round_count
    predictions, models = [], []
    for name, feature_names in FEATURE_SETS.items():
        inputs = scale_features(features, feature_names)
        networks, splits = train_networks(inputs[in_paper], paper_images.label.to_numpy(), 4, run_count, seeds)
        costs = {"parameters": networks.model.count_params(), "training_seconds": networks.seconds / run_count}
        for run_index, probabilities in enumerate(networks.predict(inputs)):
            run_key = {"model": name, "split": "paper", "seed": run_index}
            models.append(run_key | costs)
            is_test = splits[run_index] == TEST
            test_probabilities = probabilities[in_paper][is_test]
            predictions.append(
                build_prediction_table(paper_images[is_test], test_probabilities, subset="test", **run_key)
            )
            if run_index < 10:
                predictions.append(
                    build_prediction_table(other_images, probabilities[~in_paper], subset="others", **run_key)
                )
    return {"predictions": pd.concat(predictions), "models": pd.DataFrame(models)}


def run_experiment(dataset: Dataset, seeds: list[int]) -> dict[str, pd.DataFrame]:
    """Extract the features, run both procedures, and return the tables to record."""
    images = select_images(dataset)
    texture_features = texture.extract_texture_features(dataset.subset(images.index.to_numpy()))
    features = images[["image", "patient", "label", "kind", "in_paper"]]
    features = features.join([texture_features.set_index(images.index), images[["width", "height"]]])
    published_tables = run_published_procedure(features, seeds)
    held_out_tables = run_held_out_evaluation(features, seeds)
    models = pd.concat([published_tables["models"], held_out_tables["models"]])
    return published_tables | {
        "features": features.drop(columns="patient"),
        "predictions": pd.concat([published_tables["predictions"], held_out_tables["predictions"]]),
        "models": models.round(4).assign(threshold=0.5),
    }


# %%
records = report.compute(run_experiment, dataset, seeds)

# %%
Markdown(report.study.assumptions)

# %% [markdown]
# ## Results
#
# ### The range of each feature
#
# The paper's Table 1 gives each feature's minimum and maximum. We compute them both ways, and show as many digits as
# the paper does. The first three features use no GLCM, so their two columns agree.

# %%
paper_features = records.features[records.features.in_paper]
claims = {claim.name: claim for claim in report.study.claims}
measured_ranges = {}
range_rows = []
for image_feature, glcm_feature in zip(FEATURE_SETS["as computed"], FEATURE_SETS["as described"], strict=True):
    for statistic in ("min", "max"):
        quantity = f"{image_feature.removeprefix('image_')}, {statistic}"
        claim = claims[f"Table 1: {quantity}"]
        image_value = paper_features[image_feature].agg(statistic)
        glcm_value = paper_features[glcm_feature].agg(statistic)
        measured_ranges[claim.name] = image_value
        range_rows.append([quantity, claim.printed, claim.format(image_value), claim.format(glcm_value)])
format_table(pd.DataFrame(range_rows, columns=["Feature", "Published", "From the image itself", "From the GLCM"]))

# %% [markdown]
# When an image is treated as a GLCM, it is divided by the sum of its pixels, and the distance from the diagonal is
# measured in pixels. Both depend mostly on the size of the image.

# %%
megapixels = paper_features.width * paper_features.height / 1e6
energy = paper_features.image_energy
caption = "Each dot is one image, on logarithmic axes. Dots along a line mean that energy measures image size."
if megapixels.nunique() > 1:
    caption += f" The correlation is {np.log(megapixels).corr(np.log(energy)):.3f}."
scatter_table = paper_features.assign(megapixels=megapixels, energy=energy)
figure = plots.class_scatter(scatter_table, "megapixels", "energy", scale="log")
figure.titled("energy", "Energy, computed from the image itself, against image size", caption)

# %% [markdown]
# ### The number of neurons
#
# The paper's Table 2 gives the means of five runs of each size, and selects 4 neurons for having the lowest training
# MSE. We compare it with our first round, and count the rounds in which each size has the lowest MSE.

# %%
network_table = records.networks
first_round = network_table[network_table["round"] == 0]
table_2 = first_round.groupby("neurons")[["MSE", "epochs", "seconds"]].mean()
mse_by_round = network_table.pivot_table(index="round", columns="neurons", values="MSE", aggfunc="mean")
best_neuron_counts = mse_by_round.idxmin(axis=1)
neuron_table = pd.DataFrame(
    {
        "Published MSE": [claims[f"Table 2: MSE, {count} neurons"].printed for count in NEURON_COUNTS],
        "Our MSE, first round": table_2.MSE,
        "Our MSE, all rounds": network_table.groupby("neurons").MSE.mean(),
        "Rounds with the lowest MSE": best_neuron_counts.value_counts().reindex(NEURON_COUNTS, fill_value=0),
    }
)
format_table(neuron_table.rename_axis("Neurons"), ".3f")

# %%
caption = "Rows are true classes and columns are predictions. The last matrix is the sum of the other three."
for neuron_count in REPORTED_NEURON_COUNTS:
    best_predictions = records.select("predictions", model=f"best with {neuron_count} neurons", seed=0)
    predictions_by_subset = {subset.title(): best_predictions[best_predictions.subset == subset] for subset in SUBSETS}
    figure = plots.confusion_matrices(predictions_by_subset | {"All": best_predictions})
    title = f"The first round's best network with {neuron_count} neurons"
    display(figure.titled(f"confusion-{neuron_count}", title, caption))

# %%
caption = "Lower is better. The dashed line marks the lowest validation loss, whose weights are kept."
figure = plots.error_curves(records.select("errors", model="best with 4 neurons"))
figure.titled("error", "Loss curves of the first round's best network with 4 neurons", caption)

# %% [markdown]
# ### Verdicts
#
# A published accuracy is reproduced if it lies in the central 95% of the accuracies of our rounds' selected networks.
# An interval more than 10 percentage points wide would contain almost any claim, so the verdict inside one is
# "inconclusive".

# %%
measured = {
    "Bacterial cases": (paper_features["kind"] == "bacterial").sum(),
    "Best number of neurons": (best_neuron_counts == 4).mean(),
}
measured |= measured_ranges
for (neuron_count, column), value in table_2.stack().items():
    measured[f"Table 2: {column}, {neuron_count} neurons"] = value
report.judge(measured)

# %% [markdown]
# ### Held-out evaluation
#
# These networks were trained without model selection, on four feature sets:
#
# - the paper's seven features **as computed**, from the image itself, and **as described**, from the GLCM;
# - **size only**: width and height, which carry no information from the lungs;
# - **local binary patterns** (LBP), which the paper proposes as future work. They count small shapes, such as edges and
#   spots, around each pixel. We compute them after resizing, so they do not depend directly on the pixel count.

# %%
held_out_predictions = records.predictions[records.predictions.model.isin(FEATURE_SETS)]
test_scores = score_groups(held_out_predictions.query("subset == 'test'"), ["model", "seed"], "accuracy")
headline_claim = claims["Accuracy, 4 neurons"]
caption = (
    "Each box spans the middle half of the networks, with a line at their median. The dashed line is the published "
    "accuracy, which includes training images."
)
figure = plots.accuracy_boxplot(test_scores, "model", published=headline_claim.value)
figure.titled("held-out", f"Test accuracy over {test_scores.seed.nunique()} random splits", caption)

# %% [markdown]
# The table gives the mean accuracy on each network's own test images, and on the *other* images, which are the rest of
# the test directory. In the Kermany set, they include the bacterial cases that the paper set out to detect.

# %%
other_predictions = held_out_predictions.query("subset == 'others'").merge(records.features[["image", "kind"]])
other_predictions["is_correct"] = other_predictions.label == other_predictions.prediction
accuracies = test_scores.groupby("model", sort=False).accuracy.mean().to_frame("Test images")
accuracies["Other images"] = other_predictions.groupby("model").is_correct.mean()
for class_name, class_predictions in other_predictions.groupby("kind"):
    accuracies[f"Other, {class_name}"] = class_predictions.groupby("model").is_correct.mean()
format_table(accuracies.rename_axis("Features"), ".1%")

# %% [markdown]
# ## Discussion

# %%
selected_accuracies = network_table[network_table.neurons == 4].groupby("round").accuracy.max()
selected_accuracy = selected_accuracies.mean()
test_accuracy = accuracies["Test images"]["as computed"]
size_only_accuracy = accuracies["Test images"]["size only"]
verdicts = records.findings.set_index("claim").verdict
matching_count = sum(claims[name].matches(value) for name, value in measured_ranges.items())
round_text = "one round" if len(selected_accuracies) == 1 else f"{len(selected_accuracies)} rounds"

report.conclude(
    f"Munera Romero and Gómez Consuegra report an accuracy of {headline_claim.printed} for a network with seven "
    f"texture features and four hidden neurons. We repeated their selection of the best of {RUNS_PER_ROUND} networks "
    f"on {len(paper_features)} images, in {round_text}. Scored on all of them, training images "
    f"included, it averages {selected_accuracy:.1%}, and the verdict is *{verdicts[headline_claim.name]}*. "
    f"Of the {len(measured_ranges)} values in their table of features, {matching_count} match ours to the last digit "
    "when the image itself takes the place of the co-occurrence matrix. "
    f"Without model selection, the mean test accuracy is {test_accuracy:.1%} with those features, and "
    f"{size_only_accuracy:.1%} with only the width and height of each image.",
    headline=(
        f"The best of five runs reaches up to {selected_accuracies.max():.1%} with training images included; held out, "
        f"the features score {test_accuracy:.1%} and image size alone {size_only_accuracy:.1%}."
    ),
)
report.save()

# %%
Markdown(
    "The published accuracy and our held-out accuracy answer different questions. Selecting the best network and "
    f"scoring its training images changes the mean by {100 * (selected_accuracy - test_accuracy):+.1f} percentage "
    "points, without making any network better. The evidence that the features detect disease is their margin over "
    f"width and height alone, which is {100 * (test_accuracy - size_only_accuracy):+.1f} points."
)

# %% [markdown]
# ### Limitations
#
# We have neither the authors' code nor their list of files. We infer both the images and the computation of the
# features from the paper's Table 1, and have not asked the authors to confirm them. Each test set is so small that one
# image changes its accuracy by several percentage points, so compare means over many splits, and not single networks.
#
# ### Takeaways
#
# - Check a table's ranges against the definitions. A value that the described method cannot produce is a clue to what
#   was computed.
# - A number can be reproducible and still be biased. The best of many runs, scored partly on its training images, says
#   little about new patients.
# - Run a baseline that cannot see the disease. Only the margin over it is evidence of diagnosis.

# %% [markdown] tags=["not-in-reports"]
# ## Exercises
#
# 1. Train on `records.features` with only `texture.STATISTICS`. How much test accuracy do the other four features add?
# 2. In `records.networks`, select each round's network by its validation loss. How far is the mean test accuracy below
#    the accuracy that the paper's procedure reports?
