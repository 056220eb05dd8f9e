# Run this after the notebook's last cell: %run -i solutions/04_efficientnet.py
from sklearn.metrics import accuracy_score, matthews_corrcoef

from pneumo_keras.training import fit

# 1. The matrix gives the abstract's scores, but has 20% of the dataset where the abstract says 10%.
outcome_counts = [842, 13, 14, 303]
true_labels = np.repeat([1, 1, 0, 0], outcome_counts)
predicted_labels = np.repeat([1, 0, 1, 0], outcome_counts)
accuracy = accuracy_score(true_labels, predicted_labels)
mcc = matthews_corrcoef(true_labels, predicted_labels)
print(f"Accuracy {accuracy:.1%} and MCC {mcc:.4f}, on {len(true_labels) / 5856:.0%} of the 5,856 images.")

# Check: compare with the abstract.
assert round(accuracy, 3) == 0.977, "the abstract's accuracy is 97.7%"
assert round(mcc, 4) == 0.9416, "the abstract's MCC is 0.9416"


# 2. `predict` seeds NumPy before it calls a corruption, so the result is repeatable.
def add_gaussian_noise(images):
    """Add noise with a standard deviation of 10 to pixels from 0 to 255."""
    return np.clip(images + np.random.normal(0, 10, images.shape), 0, 255)


if dataset.is_recorded:
    print('Exercise 2 runs a model, so it needs `data` set to an image directory, or to "demo".')
else:
    run = fit(make_jobs(dataset)[0])
    test_images = run.get_images("test")
    noisy_predictions = run.predict(test_images, "test", add_gaussian_noise)
    difference = compute_bootstrap_difference(noisy_predictions, run.predict(test_images, "test"), "accuracy")
    print(f"Change in accuracy (95% patient bootstrap interval): {difference}")

# Check: measure the noise on a uniform gray image, where nothing is clipped.
noise = add_gaussian_noise(np.full((1, 256, 256, 1), 128.0)) - 128
assert abs(noise.mean()) < 0.5, "the noise changes the brightness"
assert abs(noise.std() - 10) < 0.5, "the noise does not have a standard deviation of 10 gray levels"
