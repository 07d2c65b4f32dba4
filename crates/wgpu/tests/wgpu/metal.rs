//! Every variant of every shader translates to Metal Shading Language. This needs no GPU.

use std::collections::BTreeSet;

use naga::{back::msl, valid};
use volano_program::reference::Reference;
use volano_program::{
    Adjust, Device, Drafter, Embed, Encoding, Linear, Matrix, Mix, Op, Permute, Program,
    ProgramBuilder, Project, Select, Term, Weights,
};
use volano_suite::{Decoder, TowerShape};
use volano_wgpu::Limits;

/// A table and a product in `encoding`, and the ops that no test decoder has.
fn small_program(encoding: Encoding) -> Program {
    let mut builder = ProgramBuilder::default();
    let [first, second, selected, logits] = [256; 4].map(|width| builder.value(width));
    let table = Matrix::random(256, 256, encoding, 1.0, 0);
    let weights = || Weights::Stacked(vec![Linear::from(table.clone())]);
    let settings = vec![[1.0; 4]; 256];
    builder.push(Op::Embed(Embed { table: table.clone(), scale: 1.0, output: first }));
    builder.push(Op::Permute(Permute { input: first, order: (0..256).collect(), output: second }));
    builder.push(Op::Adjust(Adjust { input: second, settings, output: first }));
    let terms = [first, second].map(|input| Term { input, norm: None, scale: 1.0 });
    builder.push(Op::Mix(Mix { terms, output: first }));
    builder.push(Op::Project(Project::new(first, weights(), second)));
    builder.push(Op::Select(Select { input: second, output: selected }));
    builder.push(Op::Project(Project::new(selected, weights(), logits)));
    builder.finish().unwrap()
}

fn translate(name: &str, source: &str) {
    let module = naga::front::wgsl::parse_str(source)
        .unwrap_or_else(|error| panic!("{name}: {}", error.emit_to_string(source)));
    let capabilities = valid::Capabilities::IMMEDIATES | valid::Capabilities::SUBGROUP;
    let info = valid::Validator::new(valid::ValidationFlags::all(), capabilities)
        .validate(&module)
        .unwrap_or_else(|error| panic!("{name}: {}", error.emit_to_string(source)));
    // That of macOS 11, which is the first for Apple's own chips.
    let options = msl::Options { lang_version: (2, 3), ..Default::default() };
    let (text, translated) = msl::write_string(&module, &info, &options, &Default::default())
        .unwrap_or_else(|error| panic!("{name}: {error}"));
    assert!(
        matches!(translated.entry_point_names[..], [Ok(_)]),
        "{name}: {:?}",
        translated.entry_point_names
    );
    assert!(text.contains("kernel void"), "{name}");
}

#[test]
fn every_shader_translates_to_metal() {
    let tiny = || Decoder::default().program();
    let decoders = [
        Decoder::sparse(),
        Decoder::hybrid(),
        Decoder::windowed(),
        Decoder::indexed(),
        Decoder { deep_stack: 1, ..Decoder::default() },
        Decoder::qwen3_5_35b_a3b(4),
    ];
    let programs = (Encoding::ALL.map(small_program).into_iter())
        .chain(decoders.map(|decoder| decoder.program()))
        .chain([Drafter::Lookup, Drafter::Head(tiny().into())].map(|it| tiny().with_drafter(it)));
    let (programs, capacity) = (Vec::from_iter(programs), Reference.preferred_capacity());
    let mut shaders = BTreeSet::new();
    for limits in [Limits::APPLE, crate::WITHOUT_SUBGROUPS] {
        shaders.extend(programs.iter().flat_map(|it| limits.shaders(it, &capacity).unwrap()));
        shaders.extend(limits.tower_shaders(&TowerShape::default().tower()).unwrap());
    }
    shaders.iter().for_each(|(name, source)| translate(name, source));

    let files = std::fs::read_dir("shaders").unwrap().map(|entry| entry.unwrap().file_name());
    let files = files.filter_map(|name| Some(name.to_str()?.strip_suffix(".wgsl")?.to_owned()));
    let used = shaders.iter().map(|shader| shader.0.to_owned());
    assert_eq!(used.collect::<BTreeSet<_>>(), files.collect());
}
