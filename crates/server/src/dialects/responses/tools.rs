//! Responses has namespaces and tools that take free text. A model knows only functions.

use std::collections::HashMap;

use serde_json::{Value, json};
use volano_chat::Tool;

use crate::dialects::{content, options};
use crate::{failure::Failure, field::Field};

/// The one parameter of the function that stands for a custom tool.
const INPUT: &str = "input";

/// A tool as the client knows it.
#[derive(Clone, Default)]
pub struct Declared {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
}

/// The client's tools, by the names that the model knows.
#[derive(Default)]
pub struct Catalogue(HashMap<String, Declared>);

impl Catalogue {
    /// Adds a list of tools, and the functions that stand for them to `functions`.
    pub fn add(
        &mut self,
        list: &Field<'_>,
        namespace: Option<&str>,
        functions: &mut Vec<Tool>,
    ) -> Result<(), Failure> {
        for tool in list.items()? {
            let kind = tool.get("type").required()?;
            let mut function = match kind {
                "function" => options::tool(&tool, "parameters")?,
                "custom" => custom(&tool)?,
                "namespace" => {
                    self.add(&tool.get("tools"), Some(tool.get("name").required()?), functions)?;
                    continue;
                }
                // Such as `web_search`, which only OpenAI can run.
                _ => continue,
            };
            let flat = flat_name(namespace, &function.name);
            let name = std::mem::replace(&mut function.name, flat.clone());
            let namespace = namespace.map(str::to_owned);
            if self
                .0
                .insert(flat, Declared { namespace, name, is_custom: kind == "custom" })
                .is_none()
            {
                functions.push(function);
            } else {
                return Err(tool.invalid("has the same name as an earlier tool"));
            }
        }
        Ok(())
    }

    /// A name that the model made up is passed on, for the client to answer with an error.
    pub fn find(&self, name: &str) -> Declared {
        let unknown = || Declared { name: name.to_owned(), ..Declared::default() };
        self.0.get(name).cloned().unwrap_or_else(unknown)
    }
}

pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.to_owned(),
    }
}

fn custom(tool: &Field<'_>) -> Result<Tool, Failure> {
    let mut about = "The tool's whole input, as plain text.".to_owned();
    let format = tool.get("format");
    if let Some(definition) = format.get("definition").optional::<&str>()? {
        let syntax: &str = format.get("syntax").or_default()?;
        content::append(&mut about, &format!("It must match this {syntax} grammar:\n{definition}"));
    }
    let parameters = json!({
        "type": "object",
        "properties": {INPUT: {"type": "string", "description": about}},
        "required": [INPUT],
    });
    Ok(Tool { parameters, ..options::tool(tool, "parameters")? })
}

/// The arguments of the function call that stands for a custom tool's `input`.
pub fn arguments_for(input: &str) -> String {
    json!({INPUT: input}).to_string()
}

/// The reverse. Arguments of another shape are passed on whole, for the tool to judge.
pub fn input_in(arguments: &str) -> String {
    let parsed: Value = serde_json::from_str(arguments).unwrap_or_default();
    parsed[INPUT].as_str().unwrap_or(arguments).to_owned()
}
