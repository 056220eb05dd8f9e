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
# # What is in the Kermany dataset?
#
# Most papers on pneumonia in children's chest radiographs (X-ray images) use one public dataset. Before trusting a
# score on it, we ask three questions. Does it contain duplicates? Is there *data leakage*, such as test patients who
# are also in the training set? And can the label be predicted without looking at the lungs?

# %% [markdown] tags=["not-in-reports"]
# **You will learn** to find duplicates, data leakage and shortcuts in an image dataset before you train on it.
#
# **By default this notebook shows recorded results on the real images**, and downloads nothing. To audit images
# yourself, set `data` to their directory or to "demo". The audit takes seconds, and trains no network.

# %% tags=["parameters"]
data: str = "recorded"  # or a directory, an archive, a label table, or "demo"
columns: dict = None  # the label table's column names, such as {"patient": "MRN"}
output_directory: str = None  # also write the records to this directory, as `pneumo reproduce --out` does
originals: str = None  # the full-size files, if `data` is a resized copy

# %% tags=["definition"]
import numpy as np
import pandas as pd
from IPython.display import Markdown, display

from pneumo_keras.data import audit, load_dataset
from pneumo_keras.evaluation import build_prediction_table, plots
from pneumo_keras.studies import Report, format_table, validate_parameters

validate_parameters("data-audit", globals())
dataset = load_dataset(data, columns)

# %%
report = Report("data-audit", dataset, originals=originals)
report.require(dataset.is_kermany, "These images are not the whole Kermany set")

# %% [markdown]
# ## Claims
#
# The papers that we replicate quote a few statistics of the dataset, which we can check exactly.

# %%
Markdown(report.study.published)

# %% [markdown]
# ## Method and deviations
#
# We count, hash and group the files, and fit one baseline to their headers. No network is trained.
#
# ### The images
#
# The *manifest* is a table with one row per file. Its `label` is 1 for pneumonia, the *positive* class, and 0 for
# normal. The classes are imbalanced, so the accuracy to beat is that of the *majority-class baseline*, which always
# predicts pneumonia.

# %%
manifest = dataset.manifest
directories = manifest.folder.replace("", "none").rename("Directory")
display(format_table(pd.crosstab(directories, manifest.kind.str.capitalize(), margins=True)))
Markdown(f"The majority-class baseline has an accuracy of {manifest.label.mean():.1%}.")

# %%
examples = report.examples(224)
caption = "Air is dark, and bone and fluid are bright, so pneumonia brightens parts of the lungs."
plots.image_grid(examples).titled("examples", report.examples_caption, caption)

# %% [markdown]
# The mean image of each class shows their systematic differences. Disease should appear inside the lungs. A difference
# at the edges comes from framing or from the child's size, and a network can learn that just as well.

# %%
caption = "In the third panel, red is brighter in the pneumonia images, and blue is brighter in the normal ones."
figure = plots.class_means(dataset.class_means)
figure.titled("class-means", "The mean image of each class, and their difference", caption)

# %%
Markdown(report.study.assumptions)

# %% [markdown]
# ## Results
#
# ### Duplicates
#
# A file that is in both the training set and the test set measures memorization. Identical files have identical
# *hashes*, so we hash each file's bytes and look for repeats. The recorded results store the hashes but no files.

# %%
import hashlib

if dataset.is_recorded:
    hashes = manifest.sha256
else:
    hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in dataset.paths]
files = manifest.assign(hash=hashes, is_test=manifest.folder == "test")
test_files = files[files.is_test]
duplicates = files[files.hash.duplicated(keep=False)].groupby("hash")
file_counts = {
    "Files": len(files),
    "Distinct images": files.hash.nunique(),
    "Images with duplicates": duplicates.ngroups,
    "Of those, both inside and outside the test directory": (duplicates.is_test.nunique() > 1).sum(),
    "Of those, with both labels": (duplicates.label.nunique() > 1).sum(),
    "Of those, with several patient ids": (duplicates.patient.nunique() > 1).sum(),
    "Redundant copies in the test directory": test_files.hash.duplicated().sum(),
}
format_table(pd.DataFrame(file_counts.items(), columns=["Quantity", "Count"]))

# %% [markdown]
# ### Patients
#
# Two radiographs of one patient look alike whatever the diagnosis, so a valid split keeps all of a patient's images in
# one subset. This dataset's patient ids must be parsed from the file names, and the parsing rule matters.
# `person7_bacteria` and `person7_virus` are numbered independently. Parsing both as `person7` creates a false overlap
# between the training set and the test set.

# %%
identified = files[dataset.has_patient_id]
if len(identified) < len(files):
    display(Markdown(f"Leakage cannot be measured for images without a patient id: {len(files) - len(identified):,}."))

patient_ids_by_rule = {
    "With the suffix": identified.patient,
    "Without the suffix": identified.patient.str.replace(r"_(bacteria|virus)$", "", regex=True),
}
patient_counts = {}
for rule, patient_ids in patient_ids_by_rule.items():
    test_patients = set(patient_ids[identified.is_test])
    other_patients = set(patient_ids[~identified.is_test])
    patient_counts[rule] = {
        "Patients": patient_ids.nunique(),
        "In the test directory": len(test_patients),
        "Both inside and outside it": len(test_patients & other_patients),
    }
format_table(pd.DataFrame(patient_counts).T.rename_axis("Patient id"))

# %% [markdown]
# ### Data leakage in a random split
#
# Many papers pool all the images and test on a random 10%, so a test image's patient can also be in the training set.
# Splitting by *group* prevents that. A group is one patient, or several patient ids that share a duplicate file.

# %% [markdown] tags=["not-in-reports"]
# You can measure this with scikit-learn's splitters. They draw other splits than the package does, so their estimate
# differs a little from the table after it.

# %% tags=["not-in-reports"]
from sklearn.model_selection import BaseCrossValidator, GroupShuffleSplit, ShuffleSplit


def measure_patient_leakage(splitter: BaseCrossValidator, groups: pd.Series | None = None) -> float:
    """Return the mean fraction of test images whose patient is also in the training set."""
    fractions = []
    for train_indices, test_indices in splitter.split(manifest, groups=groups):
        is_leaked = manifest.patient[test_indices].isin(manifest.patient[train_indices])
        fractions.append(is_leaked.mean())
    return np.mean(fractions)


if dataset.has_patient_id.all():
    image_splitter = ShuffleSplit(n_splits=10, test_size=0.1, random_state=0)
    group_splitter = GroupShuffleSplit(n_splits=10, test_size=0.1, random_state=0)
    leaked_fractions = {
        "Image": measure_patient_leakage(image_splitter),
        "Group": measure_patient_leakage(group_splitter, manifest.group),
    }
    display(format_table(pd.DataFrame(leaked_fractions.items(), columns=["Split by", "Leaked test images"]), ".1%"))

# %% [markdown]
# The package's `random` split samples images and its `grouped` split samples groups. Both keep the class proportions,
# and hold out another 10% for validation. The `official` split tests on the publisher's test directory. The table gives
# the fraction of each split's test images whose patient or file is also in the training set, averaged over ten seeds. A
# blank means that patient ids are missing.

# %%
leakage = pd.DataFrame(audit.measure_leakage(dataset), columns=["split", "test_images", "same_patient", "same_file"])
leakage = leakage.astype({"same_patient": float})
leakage_by_split = leakage.set_index("split")
leakage_labels = {
    "test_images": "Test images",
    "same_patient": "Patient also in training",
    "same_file": "File also in training",
}
format_table(leakage_by_split.astype({"same_file": float}).rename(columns=leakage_labels), ".1%")

# %% [markdown]
# ### A shortcut: image size
#
# A *shortcut* is a feature that predicts the label in one dataset but is unrelated to the disease. We look for one in
# the file headers. Resizing overwrites them, so we use the original files if we have them.

# %%
full_size_dataset = report.originals or dataset
headers = full_size_dataset.manifest
caption = (
    f"Each dot is one of {full_size_dataset.description}. If the two colors occupy different regions, image size "
    "predicts the label."
)
plots.class_scatter(headers, "width", "height").titled("sizes", "Original width and height, in pixels", caption)

# %% [markdown]
# A logistic regression on width, height, aspect ratio and color mode uses no pixels. We cross-validate it by patient,
# and report the *AUC* (area under the ROC curve): the probability that a random positive image scores higher than a
# random normal one. An AUC of 0.5 is chance, and 1 is perfect.

# %%
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

header_features = audit.extract_header_features(headers)
has_enough_patients = headers.groupby("label").group.nunique().min() >= 10
has_varying_feature = (header_features.nunique() > 1).any()

baseline_run = {"model": "size and colour", "split": "cross-validation", "seed": 0}
if has_enough_patients and has_varying_feature:
    model = make_pipeline(StandardScaler(), LogisticRegression())
    probabilities = cross_val_predict(
        model, header_features, headers.label, groups=headers.group, cv=GroupKFold(5), method="predict_proba"
    )[:, 1]
    baseline_predictions = build_prediction_table(headers, probabilities, subset="test", **baseline_run)
    header_auc = roc_auc_score(headers.label, probabilities)
    header_summary = f"The file headers alone predict the label with an AUC of {header_auc:.3f}."
else:
    baseline_predictions = build_prediction_table(headers.head(0), [], subset="test", **baseline_run)
    header_summary = "The test for a shortcut needs 10 patients per class, and images of different sizes."
Markdown(header_summary)

# %% [markdown]
# The table gives the AUC of each feature alone, or of its negative if that is higher. File size also reflects the
# amount of fine detail in the pixels, so some of its signal survives resizing.

# %%
shortcuts = pd.DataFrame({"data": audit.measure_shortcuts(dataset)})
if report.originals:
    shortcuts["originals"] = pd.Series(audit.measure_shortcuts(report.originals))
shortcuts.index = shortcuts.index.str.replace("_", " ")
shortcut_table = shortcuts.rename(columns={"data": "AUC", "originals": "AUC on the original files"})
format_table(shortcut_table.rename(lambda name: name.replace("colour", "color")).rename_axis("Feature"), ".3f")

# %% [markdown]
# ### Verdicts
#
# A count is reproduced if it agrees with ours to the printed digits.

# %%
report.keep(
    predictions=baseline_predictions,
    models=pd.DataFrame([baseline_run | {"parameters": 5, "threshold": 0.5}]),
    leakage=leakage,
    shortcuts=shortcuts.reset_index(names="cue"),
)
measured = {
    "Images (DenseNet paper)": len(files),
    "Images (EfficientNet paper)": len(files),
    "Normal test images": (test_files.label == 0).sum(),
    "Pneumonia test images": (test_files.label == 1).sum(),
    "Share of pneumonia in the train folder": files.label[files.folder == "train"].mean(),
}
report.judge(measured)

# %% [markdown]
# ## Discussion
#
# Duplicates and leaked patients reward a model for remembering images, and a shortcut rewards it for recognizing how an
# image was made. A split by group removes the first problem, but not the second: a shortcut that is in every directory
# survives any split. Only images from another source can expose it.

# %%
leaked_fraction = leakage_by_split.same_patient.get("random", np.nan)
if np.isnan(leaked_fraction):
    headline = "Data leakage in a random split cannot be measured: patient ids are missing, or there are too few."
else:
    headline = f"In a random split, {leaked_fraction:.1%} of the test images are of patients in the training set."

sentences = [
    f"We audited {len(files):,} files for duplicates, data leakage and shortcuts, and found {files.hash.nunique():,} "
    "distinct images.",
    header_summary,
]
verdicts = report.records.findings.verdict
if (verdicts != "not tested").all():
    reproduced_count = (verdicts == "reproduced").sum()
    sentences.append(f"Of the {len(verdicts)} statistics that the papers quote, ours agree with {reproduced_count}.")
report.conclude(" ".join(sentences), headline)
report.save()

# %% [markdown]
# ### Limitations
#
# The Kermany set has no table of patients, so its leakage is inferred from file names. That a shortcut exists does not
# show that a model uses it, and that patients leak does not show that a score is inflated. The comparison of all the
# methods measures the effect of leakage.
#
# ### Takeaways
#
# - Ask which split a score comes from. A random split of images leaks training patients into the test set.
# - Compare a method with a baseline that cannot see the disease. If image size scores as well, the method may be
#   measuring image size.
# - Resizing hides the pixel count from a network, but not its correlates: framing, distortion and sharpness remain.

# %% [markdown] tags=["not-in-reports"]
# ## Exercises
#
# 1. Count the images of each patient with `manifest.groupby("patient").size()`. Which class has more images per
#    patient, and therefore more leakage in a random split?
# 2. Find the threshold on image width that classifies the most images correctly. How does its accuracy compare with
#    the majority-class baseline?
