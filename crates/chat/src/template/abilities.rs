//! Finds out what a template can render by trying it. Many drop what they cannot, without a word.

use serde_json::{Value, json};

use super::fields::{call_json, tool_json};
use crate::syntax::Syntax;
use crate::{Role, Tool, ToolCall};

#[derive(Default)]
pub(super) struct Abilities {
    /// How it writes calls, if it renders tools, calls and results in a way that we can read.
    pub syntax: Option<&'static Syntax>,
    /// The roles that the last message can have, for a system message at the start to be shown.
    pub system_before: Vec<Role>,
    /// System messages further on, in their places.
    pub late_system: bool,
    /// Several calls in one message.
    pub parallel_calls: bool,
    /// Ids of calls in any form, not only of nine characters.
    pub any_id: bool,
    /// Text as well as reasoning ahead of a call.
    pub text_before_calls: bool,
    /// Reasoning as a block of the content, rather than a field.
    pub reasoning_blocks: bool,
    /// What comes of an image part in the user's content.
    pub image: String,
    /// The roles in whose content it shows such a part.
    pub images_from: Vec<Role>,
}

impl Abilities {
    /// `render` takes messages and tools.
    pub fn probe(render: impl Fn(Vec<Value>, Vec<Value>) -> Option<String>) -> Self {
        // Whether the template shows each of `words`, in this order.
        let shows = |messages: &[&Value], words: &[&str]| {
            let text = render(messages.iter().copied().cloned().collect(), Vec::new());
            text.is_some_and(|text| {
                let rest =
                    words.iter().try_fold(&*text, |rest, word| Some(rest.split_once(word)?.1));
                rest.is_some()
            })
        };
        let [system, user, answer, again] = [
            ("system", "Volano rules"),
            ("user", "Volano asks"),
            ("assistant", "Volano answers"),
            ("user", "Volano insists"),
        ]
        .map(|(role, content)| json!({ "role": role, "content": content }));
        let calling = |ids: &[&str]| {
            let call =
                |id: &&str| call_json(&ToolCall::new(*id, "probe", json!({ "x": id }).to_string()));
            let calls: Vec<_> = ids.iter().map(call).collect();
            json!({ "role": "assistant", "content": "", "tool_calls": calls })
        };
        let result = |id| {
            json!({
                "role": "tool", "content": "Volano got", "tool_call_id": id, "name": "probe",
            })
        };
        let (call, got) = (calling(&["first0001"]), result("first0001"));

        let tool = tool_json(&Tool { name: "volano_tool".to_owned(), ..Tool::default() });
        let round_trip = render(vec![user.clone(), call.clone(), got.clone()], vec![tool])
            .filter(|text| text.contains("volano_tool") && text.contains("Volano got"));
        let mut talking = call.clone();
        talking["content"] = "Volano answers".into();
        talking["thinking"] = "Volano thinks".into();
        let thought = json!({ "type": "thinking", "thinking": "Volano thinks" });
        let blocks = json!({ "role": "assistant", "content": [thought] });
        let endings = [
            (Role::System, vec![&system]),
            (Role::User, vec![&system, &user]),
            (Role::Assistant, vec![&system, &user, &answer]),
            (Role::Tool, vec![&system, &user, &call, &got]),
        ];
        let showing = |message: &Value| {
            let text = |text| json!({ "type": "text", "text": text });
            let mut message = message.clone();
            message["content"] =
                json!([text("Volano shows"), { "type": "image" }, text("and asks")]);
            message
        };
        let image = render(vec![showing(&user)], Vec::new()).and_then(|text| {
            Some(text.split_once("Volano shows")?.1.split_once("and asks")?.0.trim().to_owned())
        });
        let image = image.unwrap_or_default();
        let shows_result = shows(&[&user, &call, &showing(&got)], &["Volano shows", &image]);
        Self {
            images_from: [Role::User]
                .into_iter()
                .chain(shows_result.then_some(Role::Tool))
                .collect(),
            image,
            syntax: round_trip.and_then(|text| Syntax::recognise(&text)),
            system_before: endings
                .into_iter()
                .filter(|(_, messages)| shows(messages, &["Volano rules"]))
                .map(|(role, _)| role)
                .collect(),
            late_system: shows(&[&user, &system], &["Volano asks", "Volano rules"])
                && shows(&[&user, &answer, &system, &again], &["Volano answers", "Volano rules"]),
            parallel_calls: shows(
                &[&user, &calling(&["first0001", "second002"]), &got, &result("second002")],
                &["first0001", "second002"],
            ),
            any_id: shows(&[&user, &calling(&["call_1"]), &result("call_1")], &[]),
            text_before_calls: shows(&[&user, &talking, &got], &["Volano answers", "Volano got"]),
            reasoning_blocks: shows(&[&user, &blocks, &again], &["[THINK]Volano thinks"]),
        }
    }
}
