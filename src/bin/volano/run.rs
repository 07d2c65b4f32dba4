//! `volano run`: its flags, and where its prompt comes from.

use std::{
    io::{self, IsTerminal, Read},
    path::PathBuf,
    sync::atomic::AtomicBool,
};

use volano::{Conversation, Error, Message, Prompt, Request, SamplingOptions, TokenId};

use crate::{Failure, attachments::Attachments, interactive, loading::Loading, note, reply};

/// Several times what the longest contexts hold, so that an endless pipe is refused.
const MOST_PIPED_MIB: usize = 16;

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    loading: Loading,
    /// What to answer. Without it, standard input is read: a pipe whole, a terminal as a chat
    prompt: Option<String>,
    /// Show the model this PNG, JPEG, WebP or GIF file before the prompt. May be repeated
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    image: Vec<PathBuf>,
    /// Instructions that come before the conversation
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// Whether the model reasons first, and for how long [default: its template's]
    #[arg(long, value_name = "EFFORT", conflicts_with = "raw")]
    #[arg(value_parser = ["off", "on", "minimal", "low", "medium", "high", "xhigh", "max"])]
    reasoning: Option<String>,
    /// The longest reply [default: until the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// End the reply just before this text. May be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    #[command(flatten)]
    sampling: Sampling,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (defaults come from the model's generation config)")]
struct Sampling {
    /// Higher is more varied, and 0 always takes the likeliest token
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Keep the K likeliest tokens, or all if K is 0
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Keep the likeliest tokens that together have probability P
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep tokens that are at least P times as likely as the likeliest
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Above 1, discourage tokens that are in the prompt or the reply
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f32>,
    /// Subtract this from a token's logit for each time that it is in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Subtract this from the logit of each token that is in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Add to one token's logit. May be repeated
    #[arg(long, value_name = "ID=BIAS", value_parser = parse_bias)]
    logit_bias: Option<Vec<(TokenId, f32)>>,
    /// The same seed gives the same reply [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl Run {
    pub fn execute(self) -> Result<(), Failure> {
        let prompt = match &self.prompt {
            None if !io::stdin().is_terminal() => Some(read_piped(self.raw)?),
            given => given.clone(),
        };
        if prompt.as_deref() == Some("") && self.image.is_empty() {
            return Err(Failure::EmptyPrompt);
        }
        let images = Attachments::open(&self.image)?;
        let first = self.request(&[], images.message(prompt.as_deref().unwrap_or_default()));
        first.check_stops().map_err(Error::from)?;
        let may_show_images = !self.raw && (prompt.is_none() || !self.image.is_empty());
        let builder = self.loading.builder().sequences(1);
        let opened = if may_show_images { builder } else { builder.image_tokens(0) }.open()?;
        first.sampling.check(opened.program().vocabulary()).map_err(Error::from)?;
        // Text with fewer bytes than the context has tokens is likely to fit.
        let is_long = |text: &String| Ok::<_, Error>(text.len() > opened.plan()?.capacity.context);
        let model = if !self.image.is_empty() || prompt.as_ref().map_or(Ok(false), is_long)? {
            opened.load_checked(|codec, plan| {
                images.check(codec)?;
                codec.encode_within(&first.prompt, plan.capacity.context).map_err(Error::from)?;
                Ok::<_, Failure>(())
            })?
        } else {
            opened.load()?
        };
        let context = model.plan().capacity.context;
        note(format_args!("running on {}, with a context of {context} tokens", model.device()));
        if model.codec().sampling().is_greedy() && self.sampling.needs_a_temperature() {
            note(
                "warning: this model's default temperature is 0, at which --top-k, --top-p, \
                 --min-p and --seed change nothing; pass --temperature too",
            );
        }
        match prompt {
            Some(_) => reply::print(&model, &first, &AtomicBool::new(false)).map(drop),
            None => interactive::chat(&model, images, |history, next| self.request(history, next)),
        }
    }

    /// The request that answers `message`. Raw text has no history.
    fn request(&self, history: &[Message], message: Message) -> Request {
        let prompt = if self.raw {
            Prompt::Raw(message.content)
        } else {
            let earlier = self.system.iter().map(Message::system).chain(history.iter().cloned());
            Prompt::Chat(Conversation {
                messages: earlier.chain([message]).collect(),
                thinking: self.reasoning.as_ref().map(|effort| effort != "off"),
                reasoning_effort: self.reasoning.clone().filter(|e| e != "off" && e != "on"),
                ..Conversation::default()
            })
        };
        let (sampling, stop) = (self.sampling.options(), self.stop.clone());
        Request { prompt, sampling, stop, max_tokens: self.max_tokens, ..Request::default() }
    }
}

impl Sampling {
    /// Whether the flags shape a draw, and leave it to the model whether there is one.
    fn needs_a_temperature(&self) -> bool {
        let cut_off = self.top_k.is_some() || self.top_p.or(self.min_p).is_some();
        self.temperature.is_none() && (cut_off || self.seed.is_some())
    }

    fn options(&self) -> SamplingOptions {
        SamplingOptions {
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
            logit_bias: self.logit_bias.clone(),
            // Drawn here, and short, so that it can be shown and typed again.
            seed: self.seed.or_else(|| Some(fastrand::u32(..).into())),
        }
    }
}

fn parse_bias(text: &str) -> Result<(TokenId, f32), &'static str> {
    let parsed = |(id, bias): (&str, &str)| Some((id.parse().ok()?, bias.parse().ok()?));
    text.split_once('=').and_then(parsed).ok_or("expected a token id and a number, as in 42=-1.5")
}

/// A message is the same whichever system saved it. Raw text keeps its line ends.
fn read_piped(raw: bool) -> Result<String, Failure> {
    let most = MOST_PIPED_MIB << 20;
    let mut bytes = Vec::new();
    io::stdin().take(most as u64 + 1).read_to_end(&mut bytes).map_err(Failure::Input)?;
    if bytes.len() > most {
        return Err(Failure::InputTooLong(MOST_PIPED_MIB));
    }
    let text = str::from_utf8(&bytes).map_err(|_| Failure::InputNotText)?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    Ok(if raw { text.to_owned() } else { text.replace("\r\n", "\n") })
}
