# Run this after the notebook's last cell: %run -i solutions/00_data_audit.py
from sklearn.metrics import roc_curve
from sklearn.model_selection import train_test_split

# 1. The more images a patient has, the more likely a random split puts some in each subset.
image_counts = manifest.groupby(["label", "patient"]).size()
images_per_patient = image_counts.groupby("label").mean()
most_leaked_label = images_per_patient.idxmax()
print("Images per patient, by label:", images_per_patient.round(2).to_dict())

# Check: measure each class's leakage in a random split. In other datasets the classes may be too close to call.
if dataset.is_kermany:
    train_rows, test_rows = train_test_split(manifest, test_size=0.1, random_state=0)
    leakage_by_label = test_rows.patient.isin(train_rows.patient).groupby(test_rows.label).mean()
    assert most_leaked_label == leakage_by_label.idxmax(), "the other class has more leakage"

# 2. The ROC curve lists every threshold. Pneumonia images are narrower, so the score is the negated width.
false_positive_rates, true_positive_rates, thresholds = roc_curve(
    headers.label, -headers.width, drop_intermediate=False
)
prevalence = headers.label.mean()
accuracies = prevalence * true_positive_rates + (1 - prevalence) * (1 - false_positive_rates)
max_width = -thresholds[np.argmax(accuracies)]
width_accuracy = ((headers.width <= max_width) == headers.label).mean()
print(f"Predicting pneumonia up to {max_width:.0f} px: {width_accuracy:.1%}. Always pneumonia: {prevalence:.1%}.")

# Check: try every width.
best_accuracy = max(((headers.width <= width) == headers.label).mean() for width in {0, *headers.width})
assert np.isclose(width_accuracy, best_accuracy), "another threshold is more accurate"
