//! The tokenizer's routes, with the field names of vLLM and of llama.cpp.

use serde_json::{Value, json};
use volano_chat::{Chat, Codec, Prompt, Refusal, RequestError};
use volano_program::{SequenceError, TokenId};

use crate::{Server, dialects::chat_conversation, failure::Failure, field::Field};

/// Clients measure texts that would not fit the context, so these routes go beyond it.
const MAX_TOKENS: usize = 1 << 20;

pub fn tokenize(body: &Field<'_>, server: &Server) -> Result<Value, Failure> {
    let chat = server.chat()?;
    let tokens = if body.get("messages").is_given() {
        encode(&Prompt::Chat(chat_conversation(body, server)?), chat)?
    } else {
        let text = body.get("prompt").or(body.get("content")).required()?;
        let framed = body.get("add_special_tokens").or(body.get("add_special")).optional()?;
        // vLLM frames a `prompt` unasked, and llama.cpp does not frame a `content`.
        let framed = framed.unwrap_or(body.get("prompt").is_given());
        within_limit(chat, |codec, limit| {
            codec.refuse_flood(text, limit)?;
            Ok(match framed {
                true => codec.tokenizer().encode_document(text)?,
                false => codec.tokenizer().encode(text)?,
            })
        })?
    };
    Ok(json!({"count": tokens.len(), "max_model_len": chat.engine().context(), "tokens": tokens}))
}

/// The tokens of a prompt that need not fit the context.
pub fn encode(prompt: &Prompt, chat: &Chat) -> Result<Vec<TokenId>, Failure> {
    within_limit(chat, |codec, limit| codec.encode_within(prompt, limit))
}

fn within_limit(
    chat: &Chat,
    tokens: impl FnOnce(&Codec, usize) -> Result<Vec<TokenId>, RequestError>,
) -> Result<Vec<TokenId>, Failure> {
    let limit = MAX_TOKENS.max(chat.engine().context());
    match tokens(chat.codec(), limit) {
        Ok(tokens) if tokens.len() <= limit => Ok(tokens),
        Err(error) if !matches!(error.refusal(), Refusal::ContextOverflow { .. }) => {
            Err(error.into())
        }
        _ => Err(Failure::BadRequest(format!("there are more tokens than the limit of {limit}"))),
    }
}

pub fn detokenize(body: &Field<'_>, server: &Server) -> Result<Value, Failure> {
    let chat = server.chat()?;
    let tokens = body.get("tokens").required()?;
    let text = decode(&within_limit(chat, |_, _| Ok(tokens))?, chat)?;
    Ok(json!({"prompt": text, "content": text}))
}

/// The text of a client's token ids.
pub fn decode(tokens: &[TokenId], chat: &Chat) -> Result<String, Failure> {
    let vocabulary = chat.engine().vocabulary();
    if let Some(&token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
        let unknown = SequenceError::UnknownToken { token, vocabulary };
        return Err(Failure::BadRequest(unknown.to_string()));
    }
    Ok(chat.codec().tokenizer().decode(tokens))
}

pub fn info(chat: &Chat) -> Value {
    let codec = chat.codec();
    let mut info = json!({
        "bos_token": null, "eos_token": null, "pad_token": null,
        "chat_template": codec.template_source(),
        "model_max_length": chat.engine().context(),
    });
    for (name, spelling) in codec.special_tokens() {
        info[name] = spelling.as_str().into();
    }
    info
}
