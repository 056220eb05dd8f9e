# Run this after the notebook's last cell: %run -i solutions/01_texture_mlp.py

# 1. The same seeds give the same splits, so the accuracies can be compared directly.
recorded_seeds = records.provenance["parameters"]["seeds"] if dataset.is_recorded else seeds


def measure_test_accuracy(feature_names):
    """Return the mean test accuracy of 4-neuron networks on `feature_names`."""
    inputs = scale_features(records.features, feature_names)[records.features.in_paper]
    labels = paper_features.label.to_numpy()
    networks, splits = train_networks(inputs, labels, neuron_count=4, run_count=2 * round_count, seeds=recorded_seeds)
    is_correct = (networks.predict(inputs) >= 0.5) == labels
    return is_correct.mean(where=splits == TEST)


three_feature_accuracy = measure_test_accuracy(texture.STATISTICS)
print(f"Test accuracy: {three_feature_accuracy:.1%} with three features, and {test_accuracy:.1%} with all seven.")

# Check: with all seven features, the function repeats the notebook's result, up to rounding on another machine.
seven_feature_accuracy = measure_test_accuracy(FEATURE_SETS["as computed"])
assert abs(seven_feature_accuracy - test_accuracy) < 0.01, "this differs from the notebook's held-out evaluation"


# 2. Select by the validation set, and only then look at the test set.
def select_by_validation_loss(table):
    """Return the row of each round's selected network."""
    return table.loc[table.groupby("round").validation_MSE.idxmin()]


unbiased_accuracy = select_by_validation_loss(network_table).test_accuracy.mean()
print(f"Selected by validation loss: {unbiased_accuracy:.1%}. By the paper's procedure: {selected_accuracy:.1%}.")

# Check: in this example, every other criterion selects the other network of each round.
example = pd.DataFrame(
    [[0, 0.1, 0.3, 0.8, 0.8], [0, 0.2, 0.1, 0.9, 0.9], [1, 0.4, 0.1, 0.9, 0.9], [1, 0.3, 0.3, 0.8, 0.8]],
    columns=["round", "validation_MSE", "MSE", "accuracy", "test_accuracy"],
)
assert select_by_validation_loss(example).index.tolist() == [0, 3], "the selection uses another criterion"
