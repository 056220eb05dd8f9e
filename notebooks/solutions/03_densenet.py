# Run this after the notebook's last cell: %run -i solutions/03_densenet.py
from sklearn.metrics import roc_auc_score

from pneumo_keras.evaluation import score
from pneumo_keras.training import fit

# 1. Predicted labels give an ROC curve with one corner. The area under it is the mean of sensitivity and specificity.
predictions = predictions_by_model[first_backbone]
probability_auc = roc_auc_score(predictions.label, predictions.probability)
label_auc = roc_auc_score(predictions.label, predictions.prediction)
equal_metric = "balanced_accuracy"
print(f"AUC: {probability_auc:.4f} from probabilities, and {label_auc:.4f} from labels, which is the {equal_metric}.")

# Check: compute that metric from the confusion matrix.
assert np.isclose(label_auc, score(predictions, equal_metric)), f"the AUC of the labels is not the {equal_metric}"

# 2. Both views are already in the feature cache, so this takes seconds.
horizontal_flip = partial(flip_images, axes=2)
if dataset.is_recorded:
    print('Exercise 2 trains a model, so it needs `data` set to an image directory, or to "demo".')
else:
    job = make_jobs(dataset)[0]
    four_view_run = fit(job)
    two_view_run = fit(replace(job, recipe=replace(job.recipe, views=[None, horizontal_flip])))
    for name, run in {"Four views": four_view_run, "Two views": two_view_run}.items():
        print(f"{name}: validation loss {run.history.val_loss.iloc[-1]:.3f}")

# Check: the view swaps left and right, and keeps the top row on top.
assert horizontal_flip(np.array([[[1, 2], [3, 4]]])).tolist() == [[[2, 1], [4, 3]]], "this is not a horizontal flip"
