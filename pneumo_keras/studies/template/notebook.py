# %% [markdown]
# # my-paper
#
# Put the paper's model and recipe in the cells below, and its claims in `papers/my-paper/claims.toml`. Write the claims
# down before you run anything on real images.

# %% tags=["parameters"]
data: str = "demo"  # or a directory, an archive or a label table
columns: dict = None  # the label table's column names, such as {"patient": "MRN"}
output_directory: str = None  # also write the records to this directory, as `pneumo reproduce --out` does
external: str = None  # labelled images from another hospital
seeds: list[int] = [0]
quick: bool = False
epochs: int = 10  # a quick run uses 2
image_size: int = 64

# %% tags=["definition"]
import keras
from IPython.display import Markdown, display
from keras import layers

from pneumo_keras.data import Dataset, available_splits, load_dataset, make_split
from pneumo_keras.evaluation import interval_table, plots
from pneumo_keras.studies import Report, format_table, validate_parameters
from pneumo_keras.training import Job, Recipe

validate_parameters("my-paper", globals(), image_size=8)
dataset = load_dataset(data, columns)

# %%
report = Report("my-paper", dataset, quick, external=external)
report.require(dataset.is_kermany, "These images are not the whole Kermany set")

# %% [markdown]
# ## Claims
#
# Say what the paper claims, and which claim is its headline.

# %%
Markdown(report.study.published)

# %% [markdown]
# ## Method and deviations
#
# ### The model
#
# The model maps square images, with pixels from 0 to 255, to the probability of pneumonia.


# %% tags=["definition"]
def build_model() -> keras.Model:
    """Build the paper's model."""
    inputs = keras.Input((image_size, image_size, 1))
    x = layers.Rescaling(1 / 255)(inputs)
    for filters in (16, 32, 64):
        x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        x = layers.MaxPooling2D(2)(x)
    x = layers.Flatten()(x)
    outputs = layers.Dense(1, activation="sigmoid")(x)
    return keras.Model(inputs, outputs)


# %%
build_model().summary()

# %% [markdown]
# ### Training


# %% tags=["definition"]
def make_jobs(dataset: Dataset) -> list[Job]:
    """Return a job for each split and seed."""
    recipe = Recipe(optimizer=keras.optimizers.Adam(1e-3), epochs=2 if quick else epochs, batch_size=32)
    splits = [make_split(dataset, split_name, seed) for split_name in available_splits(dataset) for seed in seeds]
    return [Job("my-paper", build_model, recipe, dataset, split) for split in splits]


# %%
records = report.train(make_jobs(dataset))

# %%
Markdown(report.study.assumptions)

# %% [markdown]
# ## Results
#
# ### Learning curves

# %%
first_split = records.models.split[0]
caption = "Each line is one run. A dot marks the epoch with the lowest validation loss."
figure = plots.learning_curves(records.select("history", split=first_split))
figure.titled("learning-curves", f"Learning curves on the {first_split} split", caption)

# %% [markdown]
# ### Verdicts

# %%
report.judge({})

# %% [markdown]
# ### Scores on each split
#
# Each cell gives the mean over the seeds and, with at least five, the 95% prediction interval.

# %%
scores = interval_table(records.select("predictions", subset="test"), ["split"])
format_table(scores)

# %%
external_predictions = records.select("predictions", subset="external")
if len(external_predictions):
    display(Markdown(f"External data: {report.external_name}."))
    display(format_table(interval_table(external_predictions, ["split"])))

# %% [markdown]
# ## Discussion
#
# Say what the results show, and what they cannot show.

# %%
headline = f"On the {scores.split[0]} split, the mean test accuracy is {scores.accuracy[0].value:.1%}."
abstract = f"We trained the model on {len(dataset):,} images."  # add what the paper claimed, and what you found
report.conclude(abstract, headline)
report.save()
