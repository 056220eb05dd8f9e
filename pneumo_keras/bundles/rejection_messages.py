"""The note that `pneumo predict` writes for each reason to reject an image.

The detector assigns any unfamiliar image to its nearest OOD class: a lateral view or a photograph can be "turned" or
"inverted". The message of such a class therefore states what the model needs, and never advises editing the image.
"""

_OTHER_SOURCE_ADVICE = (
    "The detector recognizes the source of the training images, so it also rejects good radiographs from another "
    "hospital, at any age. For frontal chest radiographs from a new source, run `pneumo evaluate` on a labelled "
    "sample, then adapt the model with `pneumo train --from`."
)

REJECTION_MESSAGES = {
    "too_small": "the image is too small. This model needs a radiograph with at least {min_image_size} pixels on its "
    "shorter side.",
    "colored": "the image has colored regions, as a photograph or a heat map overlay does. This model needs a "
    "grayscale radiograph.",
    "outlier": f"the image is far from this model's training images. {_OTHER_SOURCE_ADVICE}",
    # The remaining keys are the OOD class names that scope.npz stores.
    "partial": "the image does not appear to be a frontal radiograph of the entire chest.",
    "turned": "the image does not appear to be a frontal chest radiograph with the neck at the top.",
    "inverted": "the image does not appear to be a frontal chest radiograph with bright bones and dark lungs.",
    "blurred": "the image lacks the detail of a full-resolution frontal chest radiograph.",
    "mask": "the image resembles a segmentation mask or a drawing more than a frontal chest radiograph.",
    "unlike": f"the image is out of distribution for this model. {_OTHER_SOURCE_ADVICE}",
}
