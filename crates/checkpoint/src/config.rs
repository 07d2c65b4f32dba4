//! Typed access to settings, with errors that name the file and the field.

use std::{path::Path, sync::Arc};

use serde_json::{Map, Value};

use crate::{CheckpointError, file};

/// A JSON object of settings. A null counts as absent, and `4096.0` as an integer.
#[derive(Clone, Debug)]
pub struct Config {
    path: Arc<Path>,
    /// The keys that lead to this object, each followed by a dot.
    prefix: String,
    fields: Map<String, Value>,
}

/// A type that a setting can be read as.
pub trait Field: Sized {
    /// Completes "must be".
    fn expected() -> String;

    /// The value, if it is of this type.
    fn parse(value: &Value) -> Option<Self>;
}

/// A size or a factor that is above zero. A size is at most 2^30, so that two multiply safely.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Positive<T>(pub T);

impl Config {
    pub(crate) fn new(path: &Path, fields: Map<String, Value>) -> Self {
        Self { path: path.into(), prefix: String::new(), fields }
    }

    pub(crate) fn read(path: &Path) -> Result<Self, CheckpointError> {
        let fields = serde_json::from_str(&file::read_text(path)?);
        Ok(Self::new(path, fields.map_err(|error| CheckpointError::corrupt(path, error))?))
    }

    /// A file that does not exist has no settings.
    pub(crate) fn read_optional(path: &Path) -> Result<Self, CheckpointError> {
        match Self::read(path) {
            Err(CheckpointError::MissingFile(_)) => Ok(Self::new(path, Map::new())),
            result => result,
        }
    }

    /// A copy with the fields of `defaults` that it lacks. A null stays, as in transformers.
    pub fn with_defaults(&self, defaults: &Value) -> Self {
        let mut fields = defaults.as_object().cloned().unwrap_or_default();
        fields.extend(self.fields.clone());
        Self { fields, ..self.clone() }
    }

    /// A copy with the fields of `changes` in place of its own.
    pub fn with_changes(&self, changes: &Value) -> Self {
        let mut config = self.clone();
        config.fields.extend(changes.as_object().cloned().unwrap_or_default());
        config
    }

    /// The settings of the text model, which a multimodal checkpoint nests in its own.
    pub fn text_model(&self) -> Result<Self, CheckpointError> {
        if self.raw("text_config").is_none() {
            return Ok(self.clone());
        }
        // The output head belongs to the outer model.
        let (mut text, tied) = (self.section("text_config")?, "tie_word_embeddings");
        text.fields.extend(self.raw(tied).map(|value| (tied.to_owned(), value.clone())));
        Ok(text)
    }

    /// The keys that have a value.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().filter(|(_, value)| !value.is_null()).map(|(key, _)| key.as_str())
    }

    /// A setting as it is written.
    pub fn raw(&self, key: &str) -> Option<&Value> {
        self.fields.get(key).filter(|value| !value.is_null())
    }

    /// A setting that may be absent.
    pub fn get<T: Field>(&self, key: &str) -> Result<Option<T>, CheckpointError> {
        self.raw(key).map(|_| self.require(key)).transpose()
    }

    /// A setting that must be present.
    pub fn require<T: Field>(&self, key: &str) -> Result<T, CheckpointError> {
        self.raw(key).and_then(T::parse).ok_or_else(|| self.invalid(key, T::expected()))
    }

    /// A [`Positive`] setting that may be absent.
    pub fn positive<T>(&self, key: &str) -> Result<Option<T>, CheckpointError>
    where
        Positive<T>: Field,
    {
        Ok(self.get(key)?.map(|Positive(value)| value))
    }

    /// A [`Positive`] whole number that must be present.
    pub fn size(&self, key: &str) -> Result<usize, CheckpointError> {
        self.require(key).map(|Positive(size)| size)
    }

    /// A switch, which is off unless it is set.
    pub fn flag(&self, key: &str) -> Result<bool, CheckpointError> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// A nested object, which is empty if it is absent.
    pub fn section(&self, key: &str) -> Result<Self, CheckpointError> {
        let prefix = format!("{}{key}.", self.prefix);
        Ok(Self { path: self.path.clone(), prefix, fields: self.get(key)?.unwrap_or_default() })
    }

    /// Refuses a setting that Volano does not implement, unless its value makes it do nothing.
    pub fn refuse_unless(&self, key: &str, neutral: &Value) -> Result<(), CheckpointError> {
        let same = |value: &Value| {
            value == neutral || value.as_f64().is_some_and(|x| Some(x) == neutral.as_f64())
        };
        if self.raw(key).is_none_or(same) {
            return Ok(());
        }
        Err(self.unsupported(key, format!("it runs only models where this is {neutral}")))
    }

    /// The error for a setting that makes no sense. `expected` completes "must be".
    pub fn invalid(&self, key: &str, expected: impl Into<String>) -> CheckpointError {
        let (path, field, found) = (self.path.to_path_buf(), self.name(key), self.quote(key));
        CheckpointError::Field { path, field, found, expected: expected.into() }
    }

    /// The error for a setting that makes sense, but that Volano cannot honour.
    pub fn unsupported(&self, key: &str, way_out: impl Into<String>) -> CheckpointError {
        let (path, field, found) = (self.path.to_path_buf(), self.name(key), self.quote(key));
        CheckpointError::Unsupported { path, field, found, way_out: way_out.into() }
    }

    fn name(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    fn quote(&self, key: &str) -> String {
        let text = self.raw(key).map_or("missing".to_owned(), Value::to_string);
        match text.char_indices().nth(100) {
            Some((end, _)) => format!("{}...", &text[..end]),
            None => text,
        }
    }
}

macro_rules! fields {
    ($($type:ty, $expected:literal, $parse:expr;)*) => {$(
        impl Field for $type {
            fn expected() -> String {
                $expected.to_owned()
            }

            fn parse(value: &Value) -> Option<Self> {
                let parse: fn(&Value) -> Option<Self> = $parse;
                parse(value)
            }
        }
    )*};
}

fields! {
    bool, "true or false", Value::as_bool;
    String, "a string", |value| value.as_str().map(str::to_owned);
    Map<String, Value>, "an object", |value| value.as_object().cloned();
    f64, "a number", Value::as_f64;
    f32, "a number", |value| value.as_f64().map(|x| x as f32);
    i64, "a whole number",
        |value| value.as_i64().or(value.as_f64().filter(|x| x.fract() == 0.0).map(|x| x as i64));
    usize, "a whole number from 0", |value| i64::parse(value)?.try_into().ok();
    Positive<usize>, "a whole number from 1 to 2^30",
        |value| usize::parse(value).filter(|size| (1..=1 << 30).contains(size)).map(Positive);
    Positive<f64>, "a number from 1e-30 to 1e30",
        |value| value.as_f64().filter(|x| (1e-30..=1e30).contains(x)).map(Positive);
}

impl<T: Field> Field for Vec<T> {
    fn expected() -> String {
        format!("a list in which each item is {}", T::expected())
    }

    fn parse(value: &Value) -> Option<Self> {
        value.as_array()?.iter().map(T::parse).collect()
    }
}
