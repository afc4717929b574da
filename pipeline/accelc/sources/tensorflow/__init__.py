"""Keras models, tf.functions and SavedModels, through tf2onnx."""
