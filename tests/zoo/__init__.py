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
LINE_FAULTS = [
    "distil_jsd",
    "distillation_logged",
    "inline_camera_pose",
    "inline_gram_solve",
    "inline_item_ids",
    "inline_rbf_distance",
    "manual_attention",
    "own_autocast",
    "rollout_validated",
    "self_dtype",
    "unscaled_two_layer",
]
HEALTHY_WITH_NOISE = [
    "ok_calibration_error",
    "ok_double_dqn",
    "ok_saturated_loss",
    "ok_triplet_mining",
]
WHOLE_RUN_FAULTS = [
    "batch_cast",
    "buffer_cast",
    "buffer_cast_uncached",
    "cancelling_product",
    "ema_half",
    "epoch_end_score",
    "lost_updates",
    "matcher_refuses",
    "maxsim_sum",
    "metric_state",
    "optimizer_tf32",
    "predict_unscale",
    "scaler_collapse",
    "transfer_hook",
]
UNSEEN_FAULTS = [
    "cdist_self_distance",
    "phonons",
    "rollout",
]
HEALTHY_TWINS = [
    "ok_augment_audio",
    "ok_bf16_kahan",
    "ok_epoch_confusion",
    "ok_half_queue",
    "ok_lora_frozen",
    "ok_muon",
    "ok_predict_tokens",
    "ok_scaler_low_scale",
]
ALL = FAULTS + LINE_FAULTS + HEALTHY + HEALTHY_WITH_NOISE
FORMATS = ["tf32", "bf16-mixed"]
