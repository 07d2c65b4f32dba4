//! Messages and tools: all that a chat template is given.

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{Event, Image, RequestError};

/// Messages to answer, and what the answer may do.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// Oldest first. Any order of roles will do: they are fitted to the model's template.
    pub messages: Vec<Message>,
    /// Whether the reply goes on with the text of the last message, which is the assistant's.
    pub continues: bool,
    /// What the model may call.
    pub tools: Vec<Tool>,
    /// Whether it must.
    pub tool_choice: ToolChoice,
    /// Whether the reply ends with its first call. Otherwise calls may be parallel.
    pub single_call: bool,
    /// Whether to reason before answering. `None` leaves it to the template.
    pub thinking: Option<bool>,
    /// How long to reason, in the template's words: usually `low`, `medium` or `high`.
    pub reasoning_effort: Option<String>,
    /// More variables for the template. They win over `thinking` and `reasoning_effort`.
    pub variables: Map<String, Value>,
}

impl FromIterator<Message> for Conversation {
    fn from_iter<I: IntoIterator<Item = Message>>(messages: I) -> Self {
        Self { messages: messages.into_iter().collect(), ..Self::default() }
    }
}

/// One turn of a conversation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// What they say.
    pub content: String,
    /// What they show, in order, each with the byte of `content` that it comes before.
    pub images: Vec<(usize, Image)>,
    /// What the assistant thought first.
    pub reasoning: String,
    /// What the assistant called.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool answers.
    pub tool_call_id: Option<String>,
    /// The speaker's name. A tool's is found from its call.
    pub name: Option<String>,
}

impl Message {
    /// A message with nothing but text.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }

    /// Instructions for the model.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new(Role::System, content)
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content)
    }

    /// What the model replied.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content)
    }

    /// What the call with this id returned.
    pub fn tool(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { tool_call_id: Some(call_id.into()), ..Self::new(Role::Tool, content) }
    }

    /// The same message with one more image ahead of its text, which is where models do best
    /// with it.
    #[must_use]
    pub fn with_image(mut self, image: Image) -> Self {
        self.images.insert(self.images.partition_point(|&(offset, _)| offset == 0), (0, image));
        self
    }

    /// Adds an image after all that it has so far. More text may follow.
    pub fn push_image(&mut self, image: Image) {
        self.images.push((self.content.len(), image));
    }

    /// Adds what `event` says, so that a reply's events build up the assistant's message.
    pub fn absorb(&mut self, event: &Event) {
        match event {
            Event::Reasoning(text) => self.reasoning.push_str(text),
            Event::Text(text) => self.content.push_str(text),
            Event::CallStart { id, name, .. } => self.tool_calls.push(ToolCall::new(id, name, "")),
            Event::CallArguments { index, json } => {
                if let Some(call) = self.tool_calls.get_mut(*index) {
                    call.arguments.push_str(json);
                }
            }
            _ => {}
        }
    }
}

/// The speaker of a [`Message`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Whoever instructs the model.
    System,
    /// Another name for [`Self::System`].
    Developer,
    /// Whoever talks to it.
    #[default]
    User,
    /// The model.
    Assistant,
    /// A tool that the model called.
    Tool,
}

/// A function that the model may call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tool {
    /// What the model calls it by.
    pub name: String,
    /// What it does.
    pub description: String,
    /// A JSON Schema for the object of its arguments, or null if it has none.
    pub parameters: Value,
    /// Whether every call must fit `parameters`. A schema that cannot be enforced is then refused.
    pub strict: bool,
    /// A narrower schema that every call must fit, and that the model is not shown.
    pub enforced: Option<Value>,
}

impl Tool {
    /// The tool as a grammar sees it.
    pub(crate) fn binding(mut self) -> Self {
        match self.enforced.take() {
            Some(parameters) => Self { parameters, strict: true, ..self },
            None => self,
        }
    }

    /// Where a syntax does not quote the name, any other character would end it.
    pub(crate) fn is_name_character(c: char) -> bool {
        !c.is_whitespace() && !"<>[{\"".contains(c)
    }

    pub(crate) fn check(&self) -> Result<(), RequestError> {
        if self.name.is_empty() || !self.name.chars().all(Self::is_name_character) {
            return Err(RequestError::ToolName(self.name.clone()));
        }
        if !self.parameters.is_object() && !self.parameters.is_null() {
            return Err(RequestError::ToolSchema(self.name.clone()));
        }
        Ok(())
    }

    /// `parameters`, as a schema even where there are none.
    pub(crate) fn schema(&self) -> Value {
        match &self.parameters {
            Value::Object(keywords) if !keywords.is_empty() => self.parameters.clone(),
            _ => json!({ "type": "object", "properties": {} }),
        }
    }
}

/// Whether a reply calls tools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It calls none, though it still reads their definitions.
    None,
    /// It calls at least one.
    Required,
    /// It calls this one, once.
    Named(String),
    /// It calls only some of the tools, though it still reads the definitions of all.
    Allowed {
        /// Those tools.
        names: Vec<String>,
        /// Whether it calls at least one.
        required: bool,
    },
}

/// A call that the model made.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolCall {
    /// What the result refers to it by.
    pub id: String,
    /// The tool.
    pub name: String,
    /// A JSON object. In a history it may also be empty or malformed.
    pub arguments: String,
}

impl ToolCall {
    /// A call of `name`.
    pub fn new(
        id: impl Into<String>,
        name: impl Into<String>,
        arguments: impl Into<String>,
    ) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into() }
    }

    /// The arguments as an object. Ones that are not an object are put inside one, as they came.
    pub fn object(&self) -> Value {
        match serde_json::from_str(&self.arguments) {
            Ok(object @ Value::Object(_)) => object,
            _ if matches!(self.arguments.trim(), "" | "null") => json!({}),
            _ => json!({ "malformed_arguments": self.arguments }),
        }
    }
}
