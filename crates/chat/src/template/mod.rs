//! Renders a model's chat template as transformers does.

mod json;
mod python;

use std::{collections::BTreeMap, sync::Arc};

use minijinja::{Environment, ErrorKind, Value, value::Serde};
use serde_json::Value as Json;

use crate::tokenizer::Controls;
use crate::{Conversation, Message, Role, TemplateError};

const NAME: &str = "chat template";
/// Roughly how many instructions a template may run, and how many more for each byte of input.
const BASE_FUEL: u64 = 2_000_000;
const FUEL_PER_BYTE: u64 = 200;

pub(crate) struct Template {
    environment: Environment<'static>,
    controls: Arc<Controls>,
}

impl Template {
    pub fn new(
        source: &str,
        special_tokens: &BTreeMap<String, String>,
        controls: &Arc<Controls>,
    ) -> Result<Self, TemplateError> {
        let syntax_error = |error: minijinja::Error| TemplateError::Syntax(error.to_string());
        let mut environment = python::environment(controls).map_err(syntax_error)?;
        environment.add_template_owned(NAME, python::source(source)).map_err(syntax_error)?;
        for (name, token) in special_tokens {
            environment.add_global(name.clone(), token.clone());
        }
        environment.add_global("add_generation_prompt", true);
        environment.add_global("tools", ());
        environment.add_global("documents", ());
        Ok(Self { environment, controls: controls.clone() })
    }

    /// The prompt, in which all that came from `conversation` is guarded.
    pub fn render(&self, conversation: &Conversation) -> Result<String, TemplateError> {
        if conversation.messages.is_empty() {
            return Err(TemplateError::NoMessages);
        }
        if conversation.variables.contains_key("messages") {
            return Err(TemplateError::MessagesVariable);
        }
        let mut input = Input { controls: &self.controls, bytes: 0 };
        let messages: Vec<_> = conversation.messages.iter().map(|m| input.message(m)).collect();
        let mut variables = input.fields(&conversation.variables);
        variables.push(("messages".into(), messages.into()));

        let mut environment = self.environment.clone();
        environment.set_fuel(Some(BASE_FUEL + FUEL_PER_BYTE * input.bytes as u64));
        let template = environment.get_template(NAME);
        template.and_then(|template| template.render(Value::from_pairs(variables))).map_err(
            |error| match error.kind() {
                ErrorKind::OutOfFuel => TemplateError::OutOfFuel,
                _ => TemplateError::Render(self.controls.unguard(&error.to_string())),
            },
        )
    }
}

/// Turns a caller's data into guarded values, and measures it.
struct Input<'a> {
    controls: &'a Controls,
    bytes: usize,
}

impl Input<'_> {
    /// What each value counts for besides its text.
    const VALUE_BYTES: usize = 32;

    fn message(&mut self, message: &Message) -> Value {
        // Replies show markup such as `<think>` as text, so it must read back as it was written.
        let content = self.text(&message.content, message.role == Role::Assistant);
        let own = [("role".into(), Serde(message.role).into()), ("content".into(), content)];
        Value::from_pairs(own)
    }

    fn fields<'j>(
        &mut self,
        fields: impl IntoIterator<Item = (&'j String, &'j Json)>,
    ) -> Vec<(Value, Value)> {
        fields.into_iter().map(|(key, value)| (self.text(key, false), self.json(value))).collect()
    }

    fn json(&mut self, json: &Json) -> Value {
        self.bytes += Self::VALUE_BYTES;
        match json {
            Json::String(text) => self.text(text, false),
            Json::Array(items) => items.iter().map(|i| self.json(i)).collect::<Vec<_>>().into(),
            Json::Object(fields) => Value::from_pairs(self.fields(fields)),
            scalar => Serde(scalar).into(),
        }
    }

    fn text(&mut self, text: &str, keep_markup: bool) -> Value {
        self.bytes += Self::VALUE_BYTES + text.len();
        self.controls.guard(text, keep_markup).into()
    }
}
