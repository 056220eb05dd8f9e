# Run this after the notebook's last cell: %run -i solutions/05_robust_cnn.py
from sklearn.metrics import roc_curve

from pneumo_keras.training import fit

# 1. The lowest-scoring positives resemble normal images, so detecting each one adds many false positives.
run_predictions = records.select("predictions", split=main_split, seed=seed_scores.index[0])
validation = run_predictions.query("subset == 'validation'")
_, sensitivities, thresholds = roc_curve(validation.label, validation.probability, drop_intermediate=False)
new_threshold = thresholds[np.argmax(sensitivities >= 0.99)]
normal_probabilities = run_predictions.query("subset == 'test' and label == 0").probability
for threshold in (seed_scores.threshold.iloc[0], new_threshold):
    print(f"Threshold {threshold:.3f}: test specificity {(normal_probabilities < threshold).mean():.1%}")

# Check: this threshold reaches 99%, and no higher one does.
positive_probabilities = run_predictions.query("subset == 'validation' and label == 1").probability
assert (positive_probabilities >= new_threshold).mean() >= 0.99, "the validation sensitivity is below 99%"
assert (positive_probabilities > new_threshold).mean() < 0.99, "a higher threshold reaches 99% too"


# 2. Training flips the images too, so only predictions near the threshold should change.
def flip_horizontally(images):
    """Flip a batch of shape (images, height, width, ...)."""
    return images[:, :, ::-1]


if dataset.is_recorded:
    print('Exercise 2 runs a model, so it needs `data` set to an image directory, or to "demo".')
else:
    run = fit(make_jobs(dataset)[0])
    test_images = run.get_images("test")
    probabilities = run.predict_probabilities(test_images)
    mean_probabilities = (probabilities + run.predict_probabilities(test_images, flip_horizontally)) / 2
    is_changed = (probabilities >= run.threshold) != (mean_probabilities >= run.threshold)
    print(f"{is_changed.sum()} of {len(is_changed)} predictions change.")

# Check: the flip swaps left and right, and keeps the top row on top.
assert flip_horizontally(np.array([[[1, 2], [3, 4]]])).tolist() == [[[2, 1], [4, 3]]], "this is not a horizontal flip"
