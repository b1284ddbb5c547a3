"""The ops as a FastDeploy-style graph imports them: each as `<name>` and `static_op_<name>`.

Importing this registers them with Paddle, which a Predictor needs before it opens a saved graph.
FastDeploy's `import_custom_ops` copies every name here, so it defines no others.
"""

import serveops.backends.paddle.backend
import serveops.exports

globals().update(
    (prefix + name, function)
    for name, function in serveops.exports.FUNCTIONS.items()
    for prefix in ("", "static_op_")
)
del serveops
