//! What the reply to one prompt can hold, and what that means for the engine.

use std::collections::HashSet;

use volano_program::{Ban, TokenId};

use crate::syntax::{Layout, Syntax, Thinking, hermes};
use crate::template::Template;
use crate::{Conversation, Prompt, RequestError, Tokenizer, Tool, ToolChoice};

/// Where a prompt leaves the model.
#[derive(Clone, Copy)]
pub(crate) enum Reasoning {
    Never,
    Possible(&'static Thinking),
    Begun(&'static Thinking),
    Over(&'static Thinking),
}

impl Reasoning {
    fn tags(self) -> Option<&'static Thinking> {
        match self {
            Self::Possible(tags) | Self::Begun(tags) | Self::Over(tags) => Some(tags),
            Self::Never => None,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Shape {
    pub syntax: &'static Syntax,
    pub reasoning: Reasoning,
    /// The tools that it may call.
    pub tools: Vec<Tool>,
    pub must_call: bool,
    pub single_call: bool,
    /// Whether the prompt shows tools that it may not call.
    forbids_calls: bool,
    /// Whether a grammar guides it.
    pub constrained: bool,
}

impl Shape {
    /// Nothing but text.
    pub fn plain() -> Self {
        Self {
            syntax: &hermes::SYNTAX,
            reasoning: Reasoning::Never,
            tools: Vec::new(),
            must_call: false,
            single_call: false,
            forbids_calls: false,
            constrained: false,
        }
    }

    /// `prompt` is what `template` made of `conversation`.
    pub fn new(
        conversation: &Conversation,
        template: &Template,
        prompt: &str,
    ) -> Result<Self, RequestError> {
        let (all, choice) = (&conversation.tools, &conversation.tool_choice);
        all.iter().try_for_each(Tool::check)?;
        let tools = match choice {
            ToolChoice::None => Vec::new(),
            ToolChoice::Auto | ToolChoice::Required => all.clone(),
            ToolChoice::Named(name) => select(all, std::slice::from_ref(name))?,
            ToolChoice::Allowed { names, .. } => select(all, names)?,
        };
        let tools: Vec<_> = tools.into_iter().map(Tool::binding).collect();
        let must_call = matches!(
            choice,
            ToolChoice::Required
                | ToolChoice::Named(_)
                | ToolChoice::Allowed { required: true, .. }
        );
        if must_call && tools.is_empty() {
            return Err(RequestError::NoTools);
        }
        let syntax = template.syntax();
        // In channels, no one token opens reasoning or a call, and every prompt ends alike.
        let channels = matches!(syntax.layout, Layout::Channels { .. });
        let reasoning = match template.thinking {
            None => Reasoning::Never,
            Some(tags) if conversation.continues => Reasoning::Over(tags),
            Some(tags) if channels => Reasoning::Possible(tags),
            Some(tags) if prompt.trim_end().ends_with(tags.open) => Reasoning::Begun(tags),
            Some(tags) if prompt.trim_end().ends_with(tags.close) => Reasoning::Over(tags),
            Some(tags) if template.lacks_switch_for(conversation) => Reasoning::Over(tags),
            Some(tags) => Reasoning::Possible(tags),
        };
        let forbids_calls = tools.is_empty() && !all.is_empty();
        Ok(Self {
            syntax,
            reasoning,
            must_call,
            // A model that never learnt to end its turn after a call would be forced into another.
            single_call: conversation.single_call
                || matches!(choice, ToolChoice::Named(_))
                || (must_call && !template.knows_tools()),
            forbids_calls,
            constrained: must_call
                || tools.iter().any(|tool| tool.strict)
                || (1..all.len()).contains(&tools.len())
                || (forbids_calls && channels),
            tools,
        })
    }

    /// Whether the reply to `prompt` drops the space that some vocabularies put before a first
    /// word. A grammar counts that space.
    pub fn starts_text(&self, prompt: &Prompt) -> bool {
        matches!(prompt, Prompt::Chat(chat) if !chat.continues) && !self.constrained
    }

    /// What a call can start with. A slip would be a way around the grammar.
    pub fn openers(&self) -> &'static [&'static str] {
        if self.constrained { &self.syntax.openers[..1] } else { self.syntax.openers }
    }

    /// Keeps the think tags out of what follows reasoning, and forbidden calls out of all.
    pub fn bans(&self, tokenizer: &Tokenizer) -> Vec<Ban> {
        if self.constrained || matches!(self.syntax.layout, Layout::Channels { .. }) {
            return Vec::new();
        }
        let token = |marker| tokenizer.leading_control(marker);
        let openers = self.syntax.openers.iter().filter(|_| self.forbids_calls);
        let mut bans: Vec<_> =
            openers.filter_map(|opener| Some(Ban { token: token(opener)?, after: None })).collect();
        if let Some(tags) = self.reasoning.tags()
            && let (Some(open), Some(close)) = (token(tags.open), token(tags.close))
        {
            let after = (!matches!(self.reasoning, Reasoning::Over(_))).then_some(close);
            bans.extend([open, close].map(|token| Ban { token, after }));
        }
        bans
    }

    /// The position after each message of `prompt`, where a later prompt may part from it.
    pub fn message_ends(
        &self,
        tokenizer: &Tokenizer,
        end_tokens: &[TokenId],
        prompt: &[TokenId],
    ) -> Vec<usize> {
        let others =
            self.syntax.message_ends.iter().filter_map(|end| tokenizer.leading_control(end));
        let ends: Vec<_> = end_tokens.iter().copied().chain(others).collect();
        (1..=prompt.len()).filter(|&at| ends.contains(&prompt[at - 1])).collect()
    }

    /// Where reasoning first opens in `prompt`. Templates show only that of the current request,
    /// so the prompt that follows the user's next message parts from this one there.
    pub fn first_reasoning(&self, tokenizer: &Tokenizer, prompt: &[TokenId]) -> Option<usize> {
        let open = tokenizer.encode(self.reasoning.tags()?.open).ok()?;
        prompt.windows(open.len().max(1)).position(|window| window == open)
    }
}

/// The tools that have these names.
fn select(tools: &[Tool], names: &[String]) -> Result<Vec<Tool>, RequestError> {
    let mut wanted: HashSet<_> = names.iter().collect();
    let chosen = tools.iter().filter(|tool| wanted.remove(&tool.name)).cloned().collect();
    match names.iter().find(|name| wanted.contains(name)) {
        Some(name) => Err(RequestError::UnknownTool(name.clone())),
        None => Ok(chosen),
    }
}
