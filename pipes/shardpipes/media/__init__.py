"""Decoding images and audio into tensors.

decode  the `decode` stage, which picks a codec for each field of a sample
codecs  turn the bytes of one image or audio file into a tensor
crops   chooses the region of an image that `image_size=` and `crop=` keep
jpeg    the fast path that shrinks a JPEG while decoding it
"""
