"""Decoding images, audio and video into tensors.

decode        the `decode` stage, which picks a codec for each field of a sample
segments      parses a field: bytes, a path, or a dict with one of them and a time span
images        turns the bytes of one image file into a tensor
pixels        converts an image's values to 8 bits a channel, or restores the stored ones
jpeg          the fast path, which can shrink a JPEG while decoding it
crops         chooses the region of an image that `image_size=` and `crop=` keep
audio         turns an audio file, or a segment of it, into a tensor at the wanted rate
audio_reader  reads a range of its frames with libsndfile
audio_stream  does so with PyAV, for the formats that libsndfile does not know
video         chooses the frames of a video: by `decode`'s options, or by their times
video_reader  decodes the chosen frames, and as few others as it can
clips         turns those frames into one tensor: upright, cropped, resized and in RGB
containers    opens a file with PyAV, so that FFmpeg reads nothing else
damage        finds the cuts and the failed checksums that the decoders pass over
walks         follows a container's structure beside FFmpeg, to find the damage that it skips
matroska      parses the elements of a Matroska or WebM file
mp4           finds an MP4 file's broken fragments, and the edit lists that FFmpeg can't seek in
"""
