"""Arrays whose lengths are known only when compiled code runs.

    s = sum(a[:i])   ->   s = sum(select_range(a, 0, stop=i))

Programs keep fixed shapes. While a function is traced, such an array is a value of its largest
shape, with lengths beside it. Each operation on it is translated at once, so derivatives, `vmap`,
partitioning and the backends see only ordinary primitives.
"""
