"""Row lengths and k that reach every kernel, and the sizes at which the route changes."""

# fmt: off
SHAPES = [
    # Networks: each size of k, each number of lanes, and rows that are about too long for them.
    (1, 1), (7, 2), (9, 3), (60, 4), (64, 5), (127, 8), (384, 9), (250, 16), (32, 17), (33, 32),
    (1500, 5), (666, 4), (667, 4), (1125, 8), (1126, 8), (750, 16), (751, 16),
    (450, 32), (451, 32), (200, 31), (201, 31),
    # A network with a whole block to the row.
    (2001, 1), (8192, 3), (8193, 4), (16384, 2), (16385, 2), (65528, 1), (65529, 2),
    # A block that holds the row: one warp or more, the overhang, and each size of sort.
    (33, 33), (100, 64), (1023, 65), (1024, 128), (1025, 129), (1033, 256), (1040, 257),
    (1041, 40), (1035, 1030), (2064, 50), (2065, 50), (4112, 50), (4113, 50), (4096, 4096),
    (4097, 4096), (4816, 300), (4824, 300), (16400, 20), (16401, 20), (32784, 2048), (32785, 2048),
    # Maxima: each group size, made by the block or by a kernel of their own, and two levels.
    (4096, 64), (32769, 32), (50257, 5), (70001, 1), (40000, 1024), (40000, 4096),
    (32769, 512), (262144, 4096), (262145, 4096),
    # Many blocks: whole rows sorted or selected from, an odd and an even number of merges, maxima.
    (4097, 4097), (8193, 4097), (8194, 4097), (8193, 8192), (20000, 8193), (16385, 16385),
    (40000, 20000), (131103, 4097), (180000, 4097),
]
# fmt: on

# With 32 lanes and 8 multiprocessors: a dtype, the rows, and (n, k, route) on each side.
BOUNDARIES = [
    ("bfloat16", 1, (33, 32, "network"), (33, 33, "block")),
    ("bfloat16", 1, (1125, 8, "network"), (1126, 8, "block")),
    ("bfloat16", 1, (750, 16, "network"), (751, 16, "block")),
    ("bfloat16", 1, (450, 32, "network"), (451, 32, "block")),
    ("float32", 1, (666, 4, "network"), (667, 4, "block")),
    ("float32", 1, (200, 31, "network"), (201, 31, "block")),
    ("bfloat16", 2, (2001, 4, "network"), (2001, 5, "block")),
    ("float32", 2, (2001, 2, "network"), (2001, 3, "block")),
    ("bfloat16", 1, (16384, 2, "network"), (16385, 2, "one piece")),
    ("bfloat16", 2, (65528, 1, "network"), (65529, 1, "one piece")),
    ("bfloat16", 264, (1040, 40, "block"), (1041, 40, "two words")),
    ("bfloat16", 136, (2064, 50, "two words"), (2065, 50, "two pieces")),
    ("bfloat16", 136, (4096, 64, "two pieces"), (4097, 64, "bits")),
    ("bfloat16", 48, (8168, 64, "bits"), (8169, 64, "two pieces")),
    ("bfloat16", 48, (9600, 50, "two pieces"), (9601, 50, "one piece")),
    ("float32", 72, (4112, 50, "block"), (4113, 50, "one piece")),
    ("float32", 1, (16400, 2048, "block"), (16401, 2048, "two words")),
    ("bfloat16", 1, (4112, 20, "block"), (4113, 20, "one piece")),
    ("bfloat16", 1, (6416, 100, "block"), (6417, 100, "one piece")),
    ("bfloat16", 1, (33264, 1024, "two pieces"), (33265, 1024, "maxima, two pieces")),
    ("bfloat16", 4, (32768, 512, "one piece"), (32769, 512, "two pieces")),
    ("bfloat16", 4, (65536, 1024, "two pieces"), (65537, 1024, "bits")),
    ("float32", 4, (131072, 2048, "two pieces"), (131073, 2048, "bits")),
    ("bfloat16", 1, (32784, 2048, "two words"), (32785, 2048, "bits")),
    ("bfloat16", 1, (262144, 4096, "maxima, bits"), (262145, 4096, "maxima, maxima, bits")),
    ("bfloat16", 1, (4097, 4096, "block"), (4097, 4097, "sort")),
    ("bfloat16", 1, (16384, 16384, "sort"), (16385, 16385, "radix, radix")),
    ("bfloat16", 1, (12289, 4097, "sort"), (12290, 4097, "select, sort")),
    ("float32", 2, (262144, 4097, "select, sort"), (262145, 4097, "maxima, select, select, sort")),
]
