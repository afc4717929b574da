"""ResNet-50 from Keras's applications, with seeded weights."""

import keras


def keras_resnet() -> keras.Model:
    keras.utils.set_random_seed(0)
    images = keras.Input((224, 224, 3), name="images")
    return keras.applications.ResNet50(weights=None, input_tensor=images, classifier_activation=None)
