//! The tokenizer's routes, with the field names of vLLM and of llama.cpp.

use serde_json::{Value, json};
use volano_chat::{Chat, Prompt, RequestError};
use volano_program::{SequenceError, TokenId};

use crate::{dialects::chat_conversation, failure::Failure, field::Field};

pub fn tokenize(body: &Field<'_>, chat: &Chat) -> Result<Value, Failure> {
    let codec = chat.codec();
    let tokens = if body.get("messages").is_given() {
        codec.encode(&Prompt::Chat(chat_conversation(body)?))?
    } else {
        let text = body.get("prompt").or(body.get("content")).required()?;
        let framed = body.get("add_special_tokens").or(body.get("add_special")).optional()?;
        // vLLM frames a `prompt` unasked, and llama.cpp does not frame a `content`.
        let tokens = match framed.unwrap_or(body.get("prompt").is_given()) {
            true => codec.tokenizer().encode_document(text),
            false => codec.tokenizer().encode(text),
        };
        tokens.map_err(RequestError::from)?
    };
    Ok(json!({"count": tokens.len(), "max_model_len": chat.engine().context(), "tokens": tokens}))
}

pub fn detokenize(body: &Field<'_>, chat: &Chat) -> Result<Value, Failure> {
    let text = decode(&body.get("tokens").required::<Vec<_>>()?, chat)?;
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
