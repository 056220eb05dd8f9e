# Run this after the notebook's last cell: %run -i solutions/06_comparison.py
from sklearn.metrics import roc_auc_score

# 1. An ensemble helps if its models are about equally accurate and misclassify different images.
ensemble = first_seed_predictions.groupby(["image", "label"]).probability.mean().reset_index(name="probability")
ensemble_auc = roc_auc_score(ensemble.label, ensemble.probability)
model_aucs = score_groups(first_seed_predictions, "model", "auc").set_index("model").auc
print(f"AUC of the ensemble: {ensemble_auc:.4f}. Best single model: {model_aucs.max():.4f} ({model_aucs.idxmax()}).")

# Check: average a table with one column per model, which also shows whether every model scored every image.
probabilities = first_seed_predictions.pivot(index=["label", "image"], columns="model", values="probability")
assert probabilities.notna().all(axis=None), "the models have different test images"
expected_auc = roc_auc_score(probabilities.index.get_level_values("label"), probabilities.mean(axis=1))
assert np.isclose(ensemble_auc, expected_auc), "this is not the AUC of the mean probability"

# 2. These are the images to show a radiologist, because some may be mislabelled.
is_error = first_seed_predictions.label != first_seed_predictions.prediction
is_shared_error = is_error.groupby([first_seed_predictions.label, first_seed_predictions.image]).all()
print("Misclassified by every model, by label:", is_shared_error.groupby("label").sum().to_dict())

# Check: intersect the models' sets of misclassified images.
error_sets = [set(rows.image[rows.label != rows.prediction]) for _, rows in first_seed_predictions.groupby("model")]
assert is_shared_error.sum() == len(set.intersection(*error_sets)), "the count differs from the intersection's size"
