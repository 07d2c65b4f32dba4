//! Gathers [`Text`] from the JSON and Jinja files of a folder.

use std::{collections::BTreeMap, path::Path};

use serde_json::Value;

use crate::text::{Ids, recommended_sampling};
use crate::{CheckpointError, Config, Field, Text, TokenizerData, file};

const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const TEMPLATE_JSON: &str = "chat_template.json";
const MORE_TEMPLATES: &str = "additional_chat_templates";

/// Whether [`text`] would read this file.
pub(crate) fn is_text_file(name: &str) -> bool {
    [TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, GENERATION_CONFIG, TEMPLATE, TEMPLATE_JSON]
        .contains(&name)
        || Path::new(name).parent() == Some(Path::new(MORE_TEMPLATES))
}

pub(crate) fn text(folder: &Path, config: &Config) -> Result<Text, CheckpointError> {
    let tokenizer = file::read_text(&folder.join(TOKENIZER)).map_err(|error| match error {
        CheckpointError::MissingFile(_) => CheckpointError::NoTokenizer(folder.to_owned()),
        other => other,
    })?;
    let tokenizer_config = Config::read_optional(&folder.join(TOKENIZER_CONFIG))?;
    let generation = Config::read_optional(&folder.join(GENERATION_CONFIG))?;

    let mut special_tokens = BTreeMap::new();
    let (mut end_tokens, mut end_strings) = (Vec::new(), Vec::new());
    let token_map = Config::read_optional(&folder.join(SPECIAL_TOKENS))?;
    for (name, token) in [&token_map, &tokenizer_config].into_iter().flat_map(named_tokens) {
        if matches!(name, "eos_token" | "eot_token") {
            end_strings.push(token.to_owned());
        }
        special_tokens.insert(name.to_owned(), token.to_owned());
    }
    for source in [config, &config.section("text_config")?, &generation] {
        end_tokens.extend(source.get("eos_token_id")?.into_iter().flat_map(|Ids(ids)| ids));
    }

    let keys = ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"];
    Ok(Text {
        tokenizer: TokenizerData::Json(tokenizer),
        templates: templates(folder, &tokenizer_config)?,
        special_tokens,
        end_tokens,
        end_strings,
        sampling: recommended_sampling(&generation, keys, generation.get("do_sample")?)?,
    })
}

/// A token is written as a string, or as an object with its `content`.
fn named_tokens(config: &Config) -> impl Iterator<Item = (&str, &str)> {
    let plain = config.keys().filter(|key| key.ends_with("_token"));
    let extra = config.raw("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
    plain
        .filter_map(|key| Some((key, config.raw(key)?)))
        .chain(extra.map(|(key, token)| (key.as_str(), token)))
        .filter_map(|(key, token)| Some((key, token.get("content").unwrap_or(token).as_str()?)))
}

/// Jinja files win over the tokenizer's config, as in transformers. The processor's file is last.
fn templates(
    folder: &Path,
    tokenizer_config: &Config,
) -> Result<BTreeMap<String, String>, CheckpointError> {
    let mut templates = BTreeMap::new();
    if folder.join(TEMPLATE).exists() {
        let source = file::read_text(&folder.join(TEMPLATE))?;
        templates.insert(Text::DEFAULT_TEMPLATE.to_owned(), source);
    }
    let more = folder.join(MORE_TEMPLATES);
    if more.is_dir() {
        for file in file::list(&more, 0)? {
            if let Some(name) = file.strip_suffix(".jinja") {
                templates.insert(name.to_owned(), file::read_text(&more.join(&file))?);
            }
        }
    }
    if !templates.is_empty() {
        return Ok(templates);
    }
    let found = match tokenizer_config.get("chat_template")? {
        None => Config::read_optional(&folder.join(TEMPLATE_JSON))?.get("chat_template")?,
        found => found,
    };
    Ok(found.map_or(templates, |Templates(templates)| templates))
}

struct Templates(BTreeMap<String, String>);

impl Field for Templates {
    fn expected() -> String {
        "a template, or a list of objects with a name and a template".to_owned()
    }

    fn parse(value: &Value) -> Option<Self> {
        let named =
            |item: &Value| Some((String::parse(&item["name"])?, String::parse(&item["template"])?));
        match value {
            Value::String(source) => {
                Some(Self([(Text::DEFAULT_TEMPLATE.to_owned(), source.clone())].into()))
            }
            _ => value.as_array()?.iter().map(named).collect::<Option<_>>().map(Self),
        }
    }
}
