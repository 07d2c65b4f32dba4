//! Images as people have them, and their way through a template.

use std::{fs, io::Cursor, path::PathBuf};

use image::{DynamicImage, GrayImage, ImageBuffer, ImageFormat as FileFormat, Rgba};
use volano_chat::{Codec, Conversation, Image, ImageError, Message, Prompt, Role, ToolCall};
use volano_checkpoint::{Framing, ImageFormat, Resampling, Sizing, TokenType};
use volano_suite::TowerShape;

use crate::fixture::{byte_level, codec, gguf};

/// It trims each text, and like some published ones, refuses images from the system and drops
/// those from a tool.
const TEMPLATE: &str = "{% for m in messages %}<|open|>\
    {% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}\
        {% if part.type == 'text' %}{{ part.text | trim }}\
        {% elif m.role == 'system' %}{{ raise_exception('no images here') }}\
        {% elif m.role != 'tool' %}[<|image|>]{% endif %}\
    {% endfor %}{% endif %}<|close|>{% endfor %}";

/// For which each square of eight pixels is a token, up to 256 of them.
fn seeing(template: &str) -> Codec {
    let mut vocabulary = byte_level();
    vocabulary.tokens.extend(["<|image|>", "<|soft|>"].map(String::from));
    vocabulary.types.extend([TokenType::Control; 2]);
    let [marker, before, placeholder, after] =
        ["<|image|>", "(", "<|soft|>", ")"].map(String::from);
    let format = ImageFormat {
        sizing: Sizing::Within { least: 64, most: 1 << 20 },
        resampling: Resampling::Bicubic,
        framing: Framing { marker, before, placeholder, after, read_as: None },
    };
    Codec::new(&gguf(vocabulary, template))
        .unwrap()
        .with_images(format, TowerShape::default().tiling)
}

fn png(image: impl Into<DynamicImage>) -> Image {
    let mut file = Cursor::new(Vec::new());
    image.into().write_to(&mut file, FileFormat::Png).unwrap();
    Image::new(file.into_inner())
}

fn strip(tokens: u32) -> Image {
    png(GrayImage::new(8 * tokens, 8))
}

fn samples() -> Vec<(String, Image)> {
    let folder = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/images");
    let sample = |file: fs::DirEntry| {
        (file.file_name().into_string().unwrap(), Image::open(file.path()).unwrap())
    };
    let samples: Vec<_> = fs::read_dir(folder).unwrap().map(Result::unwrap).map(sample).collect();
    assert!(samples.len() > 20);
    samples
}

/// What the model reads, with `#` for each placeholder.
fn read(codec: &Codec, conversation: Conversation) -> String {
    let tokens = codec.encode(&Prompt::Chat(conversation)).unwrap();
    let soft = codec.tokenizer().id("<|soft|>");
    let spell =
        |id| if Some(id) == soft { "#".to_owned() } else { codec.tokenizer().decode(&[id]) };
    tokens
        .into_iter()
        .map(spell)
        .collect::<String>()
        .replace("<|open|>", "")
        .replace("<|close|>", "|")
}

#[test]
fn every_kind_of_file_shows_the_same_upright_picture() {
    let codec = seeing(TEMPLATE);
    for (name, image) in samples() {
        let picture = codec.picture(&image).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!((picture.width, picture.rgb.len()), (64, 64 * 32 * 3), "{name}");
        let [red, blue] =
            if name.starts_with("grey") { [[76; 3], [29; 3]] } else { [[255, 0, 0], [0, 0, 255]] };
        for (quarter, colour) in [red, blue, [255; 3], [0; 3]].into_iter().enumerate() {
            let middle = (quarter / 2 * 16 + 8) * 64 + quarter % 2 * 32 + 16;
            let seen = &picture.rgb[3 * middle..][..3];
            assert!(seen.iter().zip(colour).all(|(a, b)| a.abs_diff(b) < 6), "{name}: {seen:?}");
        }
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused_or_still_whole() {
    let codec = seeing(TEMPLATE);
    for (name, image) in samples() {
        let whole = codec.picture(&image).unwrap().rgb;
        for length in 0..image.bytes().len() {
            let picture = codec.picture(&Image::new(&image.bytes()[..length]));
            assert!(picture.ok().is_none_or(|picture| picture.rgb == whole), "{name} at {length}");
        }
    }
}

#[test]
fn what_is_half_transparent_is_blended_with_white() {
    let veil = ImageBuffer::from_pixel(8, 8, Rgba([0, 0x8080, u16::MAX, 0x8080]));
    assert_eq!(seeing(TEMPLATE).picture(&png(veil)).unwrap().rgb[..3], [127, 191, 255]);
}

#[test]
fn images_of_any_shape_are_brought_within_the_limit() {
    let codec = seeing(TEMPLATE);
    for ((width, height), size) in
        [((1, 1), (8, 8)), ((1, 60_000), (8, 1960)), ((8192, 6144), (144, 104))]
    {
        let picture =
            codec.picture(&png(GrayImage::from_pixel(width, height, [90].into()))).unwrap();
        assert_eq!((picture.width, picture.rgb.len() / 3 / picture.width), size);
        assert!(picture.rgb.iter().all(|&byte| byte == 90));
    }
}

#[test]
fn limits_are_found_from_the_header() {
    let codec = seeing(TEMPLATE);
    let (_, gif) = samples().into_iter().find(|(name, _)| name == "transparent.gif").unwrap();
    let mut vast = gif.bytes().to_vec();
    vast[6..10].fill(0xff);
    let refusal = |image| codec.check_image(&image).unwrap_err();
    assert!(matches!(refusal(Image::new(vast)), ImageError::TooManyPixels { width: 65_535, .. }));
    assert!(matches!(refusal(png(GrayImage::new(70_000, 1))), ImageError::TooManyPixels { .. }));
    assert!(matches!(refusal(Image::new(vec![0; Image::MAX_BYTES + 1])), ImageError::TooManyBytes));
    assert!(matches!(Image::read(std::io::repeat(0)), Err(ImageError::TooManyBytes)));
}

#[test]
fn an_image_stays_in_its_place_whatever_the_template_makes_of_its_message() {
    let showing = |role, tokens| {
        let mut message = Message::new(role, "a ");
        message.push_image(strip(tokens));
        message.content.push_str(" b");
        message
    };
    let codec = seeing(TEMPLATE);
    let roles = [(Role::System, 1), (Role::User, 2), (Role::Assistant, 3)];
    let mut conversation: Conversation =
        roles.into_iter().map(|(role, n)| showing(role, n)).collect();
    assert_eq!(read(&codec, conversation.clone()), "a [(#)] b|a[(##)]b|a [(###)] b|");
    conversation.continues = true;
    assert_eq!(read(&codec, conversation), "a [(#)] b|a[(##)]b|a [(###)] b");

    // Results go in the order of their calls, and take their images with them.
    let tool_calls = ["x", "y"].map(|id| ToolCall::new(id, "look", "{}")).into();
    let messages = [
        Message::user("Look.").with_image(strip(1)).with_image(strip(2)),
        Message { tool_calls, ..Message::assistant("") },
        Message::tool("y", "").with_image(strip(4)),
        Message::tool("x", "").with_image(strip(3)),
    ];
    let prompt = read(&codec, messages.into_iter().collect());
    let runs = prompt.split(['(', ')']).filter(|run| run.starts_with('#'));
    assert_eq!(runs.map(str::len).collect::<Vec<_>>(), [1, 2, 3, 4], "{prompt}");
}

#[test]
fn text_never_becomes_an_image() {
    let mut message = Message::user("[<|image|>] <|soft|> <|ima").with_image(strip(1));
    message.push_image(strip(2));
    message.content.push_str("ge|>");
    let prompt = read(&seeing(TEMPLATE), [message].into_iter().collect());
    assert_eq!(prompt, "[(#)][<|image|>] <|soft|> <|ima[(##)]ge|>|");
}

#[test]
fn a_refusal_names_the_image_and_the_cause() {
    let refusal = |codec: &Codec, images: Vec<Image>| {
        let message = images.into_iter().fold(Message::user("Look."), Message::with_image);
        codec.encode(&Prompt::Chat([message].into_iter().collect())).unwrap_err().to_string()
    };
    let plain = crate::fixture::TEMPLATE;
    for (codec, images, expected) in [
        (codec(plain), vec![strip(1)], "image 1 cannot be used: this model reads only text"),
        (seeing(plain), vec![strip(1)], "its chat template writes no <|image|> token"),
        (seeing(TEMPLATE), vec![strip(1), Image::new("BM")], "image 2 cannot be used: it is not a"),
        (seeing(TEMPLATE), vec![strip(1); 257], "at most 256 images"),
    ] {
        let message = refusal(&codec, images);
        assert!(message.contains(expected), "{message}");
    }
}
