"""Small models that reproduce public reports of precision faults, and healthy controls. See README.md."""

FAULTS = [
    "camera_reprojection",
    "chamfer_distance",
    "fsq_indices",
    "lncc_registration",
    "pinn_lbfgs",
    "rl_logprob",
    "rope_bf16",
    "rope_tf32",
    "ssim_metric",
]
HEALTHY = [
    "ok_cnn_bn_dropout",
    "ok_converged",
    "ok_deep_resnet",
    "ok_lstm",
    "ok_mlp_regression",
    "ok_policy_gradient",
    "ok_separable_classifier",
    "ok_zero_crossing",
]
FORMATS = ["tf32", "bf16-mixed"]
