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
# # Which method is best on the same test set?
#
# Each paper chose its own split, so their published scores cannot be compared. Our reruns share their test sets, and
# every prediction is stored. This study reads those predictions and trains nothing.

# %% [markdown] tags=["not-in-reports"]
# **You will learn** to compare models with paired differences, and to tell data leakage from distribution shift.
#
# **By default this notebook shows recorded runs on the real images.** To compare your own, set `reports` to an output
# directory of `pneumo reproduce`. It takes seconds.

# %% tags=["parameters"]
reports: str = None  # a directory of reports. None selects the package's reference results
output_directory: str = None  # also write the records to this directory, as `pneumo reproduce --out` does
kind: str = None  # the run type, such as "full" or "demo", if the directory has several

# %% tags=["definition"]
import re
from itertools import combinations

import numpy as np
import pandas as pd
from IPython.display import Markdown, display

from pneumo_keras.evaluation import MIN_SEEDS, interval_table, paired_difference, plots, score_groups
from pneumo_keras.studies import Report, Results, format_table, validate_parameters

validate_parameters("comparison", globals())

# The papers' models are listed by name, so that adding a study changes no verdict.
FROM_SCRATCH_MODEL = "small-cnn"
PRETRAINED_MODELS = ["densenet121", "densenet169", "densenet201", "efficientnet-b4"]

# %%
results = Results(reports, kind)
report = Report("comparison", results)
test_predictions = results.predictions.query("subset == 'test'")

# %% [markdown]
# ## Claims
#
# The small-CNN post warns against pretraining on photographs, but gives no number. We test a related statement of our
# own.

# %%
Markdown(report.study.published)

# %% [markdown]
# ## Method and deviations
#
# Each *run* trained one model on one split with one *seed*, which fixes its random numbers. We take the runs of each
# study's main recipe, without its controls and variations. The table accounts for all of them.

# %%
devices = results.models.reindex(columns=["trained_on"]).trained_on.astype(object).fillna("unrecorded hardware")
run_table = results.models.groupby(["model", devices.rename("Device and backend")]).size().reset_index(name="Runs")
dataset_names = run_table.model.map(results.describe_images())
if dataset_names.nunique() > 1:
    run_table["Images"] = dataset_names
display(format_table(run_table))

run_summary = f"Runs in total: {len(results.models)}."
if results.reference_studies:
    run_summary += f" Those of {', '.join(results.reference_studies)} are the package's reference results."
Markdown(run_summary)

# %%
Markdown(report.study.assumptions)

# %% [markdown]
# ## Results
#
# ### Every model on every split
#
# `official` tests on the publisher's test directory. `random` tests on 10% of the pooled images, and `grouped` does the
# same with all of a patient's images in one subset. The score to beat is that of the
# *majority-class baseline*, which always predicts pneumonia.

# %%
SPLIT_ORDER = {"official": 0, "grouped": 1, "random": 2}

baseline_predictions = results.baseline_predictions.query("subset == 'test'")
scores = interval_table(pd.concat([test_predictions, baseline_predictions]), ["split", "model"])
scores = scores.sort_values("split", key=lambda names: names.map(SPLIT_ORDER), kind="stable", ignore_index=True)

published_accuracies = None
if results.run_type == "full":
    claims = [claim for name in results.compared_records for claim in results.studies[name].claims]
    accuracy_claims = [claim for claim in claims if claim.kind == "rate" and claim.metric == "accuracy"]
    published_accuracies = pd.DataFrame(
        [[claim.model, claim.split, claim.value] for claim in accuracy_claims], columns=["model", "split", "accuracy"]
    )
caption = (
    "A dot is the mean of a model's seeds, a line is the 95% prediction interval for one more seed, and a cross is a "
    "published accuracy. Compare models within a panel, and splits between panels."
)
figure = plots.score_intervals(scores, "accuracy", published_accuracies)
figure.titled("scores", "Test accuracy on each split", caption)

# %% [markdown]
# Each cell gives the mean over the seeds and, with at least five, the 95% *prediction interval*: the range in which a
# rerun with another seed is expected. *Sensitivity* is the recall of pneumonia, *specificity* is the recall of normal
# images, and the *AUC* is the probability that a random pneumonia image scores higher than a random normal one.

# %%
format_table(scores)

# %% [markdown]
# Others have published these results on the official test set. A blank is a value that we do not have.

# %%
published_scores = pd.read_csv(report.study.paper_directory / "published.csv")
format_table(published_scores.rename(columns={"source": "Source"}))

# %% [markdown]
# ### Published and measured scores
#
# A paper's headline score can be compared only with reruns on that paper's own split, and only if there are enough
# seeds for an interval.

# %%
headline_tables = []
for name, study in results.studies.items():
    if name not in results.records:
        continue
    headline_claims = [claim.name for claim in study.claims if claim.headline and claim.kind != "goal"]
    findings = results.records[name].findings
    findings = findings[findings.claim.isin(headline_claims)].dropna(subset="low")
    if len(findings):
        headline_tables.append(findings.assign(claim=f"{name}, " + findings.claim))
if results.run_type == "full" and headline_tables:
    caption = (
        "A cross is the published accuracy, and a dot is our mean, with its 95% interval. A verdict also depends on "
        "released models and on other settings, which each report gives."
    )
    figure = plots.forest_plot(pd.concat(headline_tables))
    display(figure.titled("verdicts", "Published scores, and our reruns", caption))

# %% [markdown]
# ### Are the differences statistically significant?
#
# Two intervals can overlap although one model is consistently better, because both models misclassify the same hard
# images. A *paired* difference compares them on the same images, and is *statistically significant* if its 95%
# confidence interval excludes zero. The interval accounts for both test patients and seeds, so a model with a single
# run has none.

# %%
hardest_split = "official" if "official" in set(test_predictions.split) else "grouped"
hardest_predictions = test_predictions[test_predictions.split == hardest_split]

run_scores = score_groups(test_predictions, ["model", "split", "seed"], "accuracy")
mean_accuracies = run_scores.groupby(["model", "split"]).accuracy.mean().unstack()
hardest_accuracies = mean_accuracies[hardest_split].dropna().sort_values(ascending=False)
ranked_models = hardest_accuracies.index

paired_predictions = hardest_predictions
if hardest_split == "grouped":
    # Each seed has its own test set, so only the seeds that all models share can be paired.
    models_per_seed = hardest_predictions.groupby("seed").model.transform("nunique")
    paired_predictions = hardest_predictions[models_per_seed == hardest_predictions.model.nunique()]
predictions_by_model = dict(list(paired_predictions.groupby("model")))
paired_models = [model for model in ranked_models if model in predictions_by_model]

differences = []
for model, other_model in combinations(paired_models, 2):
    pair = predictions_by_model[model], predictions_by_model[other_model]
    row = {
        "Comparison": f"{model} minus {other_model}",
        "Difference in accuracy": paired_difference(*pair, "accuracy").points,
        "Difference in AUC": f"{paired_difference(*pair, 'auc'):+.3f}",
    }
    differences.append(row)
if differences:
    display(Markdown(f"These differences are on the {hardest_split} split."), format_table(pd.DataFrame(differences)))
else:
    display(Markdown("A paired difference needs two models with the same test images."))

# %% [markdown]
# ### Does pretraining lower accuracy?
#
# We compare the small CNN, which is trained from scratch, with the mean of the papers' pretrained models. These models
# differ in more than pretraining, so see also the hyperparameter search of the package's own model, which removes
# pretraining and changes nothing else.

# %%
pretrained_accuracies = hardest_accuracies.reindex(PRETRAINED_MODELS).dropna()
from_scratch_accuracy = hardest_accuracies.get(FROM_SCRATCH_MODEL, np.nan)
accuracy_difference = from_scratch_accuracy - pretrained_accuracies.mean()
from_scratch_seeds = paired_predictions.seed[paired_predictions.model == FROM_SCRATCH_MODEL]

if np.isnan(accuracy_difference):
    measurement = "This needs the reports of the small CNN and of a pretrained model."
elif from_scratch_seeds.nunique() < MIN_SEEDS:
    measurement = f"A verdict needs at least {MIN_SEEDS} seeds of the small CNN."
else:
    measurement = 100 * accuracy_difference
    display(Markdown(f"The small CNN's accuracy minus their mean is {measurement:+.1f} percentage points."))

report.keep(predictions=test_predictions, models=results.models)
published_claim, substitute_claim = report.study.claims
measured = {
    published_claim.name: "The post gives no number or test. Our own test is listed separately.",
    substitute_claim.name: measurement,
}
report.judge(measured)

# %% [markdown]
# ### How much of a score is due to the split?
#
# `random` differs from `grouped` only by *patient leakage*: some test patients are also in the training set. `grouped`
# differs from `official` only by pooling the directories, which removes the *distribution shift* between the train
# directory and the separately collected test directory. The table gives the mean accuracies, and the gain from each in
# percentage points.

# %%
split_effects = mean_accuracies.reindex(index=ranked_models, columns=["random", "grouped", "official"])
leakage_gains = 100 * (split_effects["random"] - split_effects["grouped"]).dropna()
pooling_gains = 100 * (split_effects["grouped"] - split_effects["official"]).dropna()
split_table = split_effects.add_prefix("Accuracy, ")
split_formats = dict.fromkeys(split_table, ".1%")
for label, gains in {"Gain from leakage": leakage_gains, "Gain from pooling": pooling_gains}.items():
    split_table[label] = gains
    split_formats[label] = "+.1f"
format_table(split_table, split_formats)

# %% [markdown]
# ### Calibration and etiology
#
# A model is *calibrated* if about 80% of the images that it scores near 0.8 show pneumonia, and likewise for any other
# probability. The *calibration error* is the mean deviation from that, and the *Brier score* is the mean squared error
# of the probabilities. The *etiology* is the cause of the pneumonia, bacterial or viral. The table gives means
# over the seeds, on the same split as the paired differences.


# %%
def parse_etiology(image_name: str) -> str:
    """Return the etiology that a pneumonia image's file name states."""
    matches = re.findall("bacteria|virus|viral", image_name.lower())
    if not matches:
        return "pneumonia"
    return "bacterial" if matches[-1] == "bacteria" else "viral"


calibration_scores = score_groups(hardest_predictions, ["model", "seed"], "calibration_error", "brier")
model_details = calibration_scores.groupby("model")[["calibration_error", "brier"]].mean()
detail_formats = dict.fromkeys(model_details, ".3f")

positives = hardest_predictions[hardest_predictions.label == 1]
for etiology, cases in positives.groupby(positives.image.map(parse_etiology)):
    label = f"Sensitivity, {etiology}"
    model_details[label] = cases.groupby("model").prediction.mean()
    detail_formats[label] = ".1%"
format_table(model_details.loc[ranked_models], detail_formats)

# %%
is_first_seed = hardest_predictions.seed == hardest_predictions.groupby("model").seed.transform("min")
first_seed_predictions = hardest_predictions[is_first_seed]
caption = (
    "Each line is one run. A better ranking bends the ROC curve to the upper left, and the precision-recall curve to "
    "the upper right. Probabilities are calibrated if the third curve follows the diagonal."
)
plots.score_curves(first_seed_predictions).titled("curves", f"Each model's first seed, {hardest_split} split", caption)

# %% [markdown]
# ### File size and latency
#
# Both are those of the Keras model without CPU optimizations. *Latency* is the time to classify one decoded image on a
# CPU, and each run measured it on its own machine. We summarize it as each model's own report does: by the mean over
# the runs on the split of its claims. The range covers the main runs of every split. Where it is wide, the machines
# differed, and a smaller gap between models means little.

# %%
claimed_splits = {claim.model: claim.split for study in results.studies.values() for claim in study.claims}
all_latencies = results.models.groupby("model").latency_ms
claimed_runs = results.models[results.models.split == results.models.model.map(claimed_splits)]
latencies = claimed_runs.groupby("model").latency_ms.mean().combine_first(all_latencies.mean())
costs = pd.DataFrame(
    {
        "File size (MB)": results.models.groupby("model").file_bytes.max() / 1e6,
        "Latency (ms)": latencies,
        "Range (ms)": all_latencies.agg(lambda values: f"{values.min():.1f} to {values.max():.1f}"),
    }
)
format_table(costs.loc[ranked_models], ".1f")

# %% [markdown]
# ### Another hospital
#
# *External* images come from another hospital, and no run was trained on them. Compare models only on the same images.

# %%
external_predictions = results.predictions.query("subset == 'external'")
external_names = external_predictions.model.map(results.describe_images("external"))
if external_predictions.empty:
    display(Markdown("No external images were scored."))
for external_name, predictions in external_predictions.groupby(external_names):
    display(Markdown(f"External data: {external_name}."), format_table(interval_table(predictions, ["model"])))

# %% [markdown]
# ### The texture network
#
# The network on seven texture features trains on part of the test directory, so it is absent from the tables above. If
# it has a report, we compare it with the image models on the rest of that directory.

# %%
METRICS = ["accuracy", "sensitivity", "specificity"]

texture_predictions = pd.DataFrame()
if "texture-mlp" in results.records:
    texture_predictions = results.records["texture-mlp"].select("predictions", subset="others", model="as computed")
if len(texture_predictions):
    official_predictions = test_predictions.query("split == 'official'")
    cnn_predictions = official_predictions[official_predictions.image.isin(texture_predictions.image)]
    shared_predictions = pd.concat([texture_predictions.assign(model="texture-mlp"), cnn_predictions])
    shared_scores = score_groups(shared_predictions, ["model", "seed"], *METRICS).groupby("model")[METRICS].mean()
    display(Markdown(f"These are means over the runs, on {texture_predictions.image.nunique():,} images."))
    display(format_table(shared_scores.sort_values("accuracy", ascending=False)))

# %% [markdown]
# ## Discussion
#
# A high score on a random split has two possible causes besides a good model. If patient leakage were the cause, the
# grouped split would remove the gain. If the gain comes from pooling instead, the publisher's test directory differs
# from the train directory, and a pooled split hides how a model copes with that difference. A new hospital is likely to
# differ more, so the official split is the more cautious guide.

# %%
headline = f"On the {hardest_split} split, {ranked_models[0]} has the highest accuracy, {hardest_accuracies.max():.1%}."
sentences = ["Scores from different splits cannot be compared, so we scored every model on the same test images."]
if not np.isnan(accuracy_difference):
    sentences.append(
        f"The small CNN, trained from scratch, scores {from_scratch_accuracy:.1%}, and the papers' pretrained models "
        f"average {pretrained_accuracies.mean():.1%}."
    )
if len(leakage_gains) and len(pooling_gains):
    sentences.append(
        f"Patient leakage changes accuracy by {leakage_gains.min():+.1f} to {leakage_gains.max():+.1f} percentage "
        f"points, and pooling the publisher's directories by {pooling_gains.min():+.1f} to {pooling_gains.max():+.1f}."
    )

is_paper_model = scores.model.isin([FROM_SCRATCH_MODEL, *PRETRAINED_MODELS])
specificities = scores.specificity[is_paper_model & (scores.split == "official")]
false_positive_rates = [1 - specificity.value for specificity in specificities]
if len(false_positive_rates) > 1:
    sentences.append(
        f"Our reruns of the papers' CNNs classify {min(false_positive_rates):.1%} to {max(false_positive_rates):.1%} "
        "of the official test set's normal images as pneumonia."
    )
report.conclude(" ".join(sentences), headline)
report.save()

# %% [markdown]
# ### Limitations
#
# These are our reruns, with our assumptions, and not the authors' own models. Only the package's own model was tuned by
# us, and its first prototypes were scored on the official test set, so the comparison favors it. The gains from leakage
# and pooling have no intervals, and some rest on one seed.
#
# ### Takeaways
#
# - Compare methods with paired differences on the same test set. Scores from different splits are not comparable.
# - Data leakage is not the only way for a test set to be too easy. Sampling it from the same pool as the training set
#   hides any distribution shift.
# - A model can rank images well and still have a poor decision threshold. Read accuracy together with the AUC.

# %% [markdown] tags=["not-in-reports"]
# ## Exercises
#
# 1. Build an *ensemble*: average the probabilities of every model's first seed on the hardest split. Is its AUC higher
#    than that of the best single model?
# 2. How many of that split's images does every model's first seed misclassify, and of which class are they?
