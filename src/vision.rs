//! Decides whether a model's vision tower is loaded, and for images of what size.

use volano_chat::ImageError;
use volano_models::{Model, Vision};
use volano_program::Device;

use crate::Builder;

/// The tower for images of at most `tokens`, or why there will be none.
pub(crate) fn choose(
    model: &Model,
    tokens: Option<usize>,
    device: &dyn Device,
) -> Result<Vision, ImageError> {
    let unavailable = |cause: &dyn ToString| ImageError::Unavailable(cause.to_string());
    let vision = model.vision.as_ref().ok_or(ImageError::TextOnly)?;
    if tokens == Some(0) {
        return Err(unavailable(&"--image-tokens 0 has switched them off"));
    }
    let Vision { tower, format } = vision.clone().map_err(|cause| unavailable(&cause))?;
    let tower = tower.limited(tokens.unwrap_or(Builder::IMAGE_TOKENS));
    device.tower_footprint(&tower).map_err(|cause| unavailable(&cause))?;
    Ok(Vision { tower, format })
}
