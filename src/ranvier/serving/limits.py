"""What one server takes on. The manual states each of these."""

#: In one request's body.
BYTES = 16 << 20
#: In all the bodies above `SMALL_BYTES` that are on their way in or out.
BYTES_IN_ALL = 256 << 20
SMALL_BYTES = 64 << 10
#: Texts, images or rows in one request.
ITEMS = 2048
#: Named inputs in one request, which may be the columns of a table.
INPUTS = 4096
#: In all the texts of one request.
CHARACTERS = 1 << 20
#: Of one tensor, and so how deeply its data may nest.
AXES = 8
#: In one image, as it is sent.
PIXELS = 1 << 25
#: In one answer.
VALUES = 1 << 23
#: In the largest value that a model works out for one call.
WORKING_BYTES = 1 << 30
#: Compiled for one model. No more stay in `jit`'s cache, so others would be compiled again.
SHAPES = 64
#: In a request to a model whose rows mix, since each number of them is a shape.
MIXING_ROWS = 8
#: Requests for rows that have been accepted and not yet computed.
REQUESTS = 256
#: Texts that one request asks to have written; that are being written; and that wait for a place.
CHOICES = 16
WRITING = 16
WAITING_TO_WRITE = 64
#: Strings that end a text, and the length of each.
STOPS = 16
STOP_CHARACTERS = 256
#: Tokens of a prompt with its answer, and steps of a sequence, unless `context` is given.
TOKENS = 2048
STEPS = 512
#: Open at once. Past it, the oldest that is waiting for its client is dropped.
CONNECTIONS = 4096
#: How long a client may take to send a request, or go without reading its answer.
PATIENCE_SECONDS = 30.0
