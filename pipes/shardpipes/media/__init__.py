"""Decoding images and audio into tensors.

decode  the `decode` stage, which picks a codec for each field of a sample
images  turns the bytes of one image file into a tensor
pixels  converts an image's values to 8 bits a channel, or restores the stored ones
jpeg    the fast path, which can shrink a JPEG while decoding it
crops   chooses the region of an image that `image_size=` and `crop=` keep
audio   turns the bytes of one audio file into a tensor
damage  finds the cuts and the failed checksums that Pillow and libsndfile pass over
"""
