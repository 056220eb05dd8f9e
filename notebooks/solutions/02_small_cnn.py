# Run this after the notebook's last cell: %run -i solutions/02_small_cnn.py
from sklearn.metrics import roc_curve

from pneumo_keras.training import fit


def find_threshold(predictions, min_sensitivity):
    """Return the highest threshold whose sensitivity on `predictions` is at least `min_sensitivity`."""
    _, sensitivities, thresholds = roc_curve(predictions.label, predictions.probability, drop_intermediate=False)
    return thresholds[np.argmax(sensitivities >= min_sensitivity)]


def format_test_scores(predictions, threshold):
    """Return the sensitivity and specificity on the test rows of `predictions`, as text."""
    rows = predictions.query("subset == 'test'")
    is_correct = (rows.probability >= threshold) == rows.label
    specificity, sensitivity = is_correct.groupby(rows.label).mean()
    return f"sensitivity {sensitivity:.1%}, specificity {specificity:.1%}"


def get_validation_positives(predictions):
    """Return the validation rows of `predictions` that show pneumonia."""
    return predictions.query("subset == 'validation' and label == 1")


# 1. A threshold that is chosen on the test set is fitted to it, so the test score would be biased upward.
first_seed = weighted_predictions.seed.min()
weighted_run = records.select("predictions", split=main_split, role="main", seed=first_seed)
threshold = find_threshold(weighted_run.query("subset == 'validation'"), 0.99)
print(f"Threshold {threshold:.3f} on the test set: {format_test_scores(weighted_run, threshold)}")

# Check: this threshold reaches 99%, and no higher one does.
probabilities = get_validation_positives(weighted_run).probability
assert (probabilities >= threshold).mean() >= 0.99, "the validation sensitivity is below 99%"
assert (probabilities > threshold).mean() < 0.99, "a higher threshold reaches 99% too"

# 2. The difference that remains at equal sensitivity is one of ranking. The rest was due to the threshold.
unweighted_run = records.select("predictions", split=main_split, role="control", seed=first_seed)
if unweighted_run.empty:
    print("Exercise 2 needs the run without class weights: seed 0, with `compare_unweighted = True`.")
else:
    target_sensitivity = get_validation_positives(weighted_run).prediction.mean()
    matched_threshold = find_threshold(unweighted_run.query("subset == 'validation'"), target_sensitivity)
    print(f"Weighted, at threshold 0.5: {format_test_scores(weighted_run, 0.5)}")
    print(f"Unweighted, at threshold {matched_threshold:.3f}: {format_test_scores(unweighted_run, matched_threshold)}")

    # Check: both runs have as many true positives, apart from images that are tied at the threshold.
    expected_count = (get_validation_positives(weighted_run).probability >= 0.5).sum()
    probabilities = get_validation_positives(unweighted_run).probability
    assert (probabilities >= matched_threshold).sum() >= expected_count, "the threshold is too high"
    assert (probabilities > matched_threshold).sum() < max(expected_count, 1), "the threshold is too low"

# 3. Identical images in every epoch are easier to fit. The validation loss shows whether that generalizes.
if dataset.is_recorded:
    print('Exercise 3 trains a model, so it needs `data` set to an image directory, or to "demo".')
else:
    job = make_jobs(dataset)[0]
    augmented_run = fit(job)
    unaugmented_run = fit(replace(job, recipe=replace(job.recipe, augmentation=None)))
    for name, run in {"With augmentation": augmented_run, "Without": unaugmented_run}.items():
        print(
            f"{name}: training loss {run.history.loss.iloc[-1]:.3f}, validation loss {run.history.val_loss.min():.3f}"
        )

    # Check: the two runs share their seed, so their losses differ only if their training images did.
    assert unaugmented_run.history.loss[0] != augmented_run.history.loss[0], "both runs trained on the same images"
    assert unaugmented_run.job.recipe.augmentation is None, "the second run is still augmented"
