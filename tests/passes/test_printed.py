"""What each pass does to a few lines of program: `-` lines go, and `+` lines come.

After a deliberate change, run this file with `EXPECTTEST_ACCEPT=1`, and read the difference.
"""

import difflib
import re

import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

import meshwright as mw
from meshwright.ir.printing import format_program
from tests.models import Lambda

DP, FSDP = mw.Mesh(dp=2), mw.Mesh(fsdp=2)


def changes(name, job, module="", only="", **options):
    """Returns the lines of the step that a pass changes, in `module` and with a match for `only`.

    `job` is a model and its batch, and `options` go to `mw.plan`. Raises `KeyError` if the pass is skipped.
    """
    seen = {}
    passes = mw.passes.PassManager([name], watch=lambda ran, *programs: seen.update({ran: programs}))
    mw.plan(*job, cluster="1x2xH100", passes=passes, search=False, **{"mesh": mw.Mesh(dp=1)} | options)
    before, after = (lines(programs.step, module, only) for programs in seen[name])
    return "\n".join(line for line in difflib.ndiff(before, after) if line[0] in "+-" or line.endswith(":"))


def lines(program, module, only):
    """Values lose their numbers, since one new op would change those of all that follow."""
    found = []
    for line in format_program(program).splitlines():
        if line in ("forward:", "backward:"):
            found.append(line)
        elif line.startswith("  ") and (not module or f"# {module}" in line) and re.search(only, line):
            line = re.sub(r"%\d+: |aten\.|\.default|  # \S+|torch\.", "", line.strip())
            line = re.sub(r"%\d+", "_", line)
            found.append(line if len(line) < 100 else line[:96] + " ...")
    return found


def linear(width=4, bias=False):
    with torch.device("meta"):
        model = Lambda(lambda m, x: m.layer(x).sum(), layer=nn.Linear(width, 2 * width, bias=bias))
        return model, (torch.randn(6, width),)


def blocks(count):
    def block():
        up, down = nn.Linear(4, 8, bias=False), nn.Linear(8, 4, bias=False)
        return Lambda(lambda m, x: x + m.down(F.silu(m.up(x))), up=up, down=down)

    model = Lambda(lambda m, x: m.blocks(x).sum(), blocks=nn.Sequential(*(block() for _ in range(count))))
    return model, (torch.randn(6, 4),)


def classifier():
    model = Lambda(lambda m, x, y: F.cross_entropy(m.head(x), y), head=nn.Linear(4, 9, bias=False))
    return model, (torch.randn(6, 4), torch.zeros(6, dtype=torch.long))


def masked_attention():
    def attend(m, x, mask):
        return F.scaled_dot_product_attention(m.layer(x), x, x, mask).sum()

    batch = torch.randn(3, 2, 5, 8), torch.ones(3, 1, 5, 5, dtype=torch.bool)
    return Lambda(attend, layer=nn.Linear(8, 8, bias=False)), batch


def normed():
    model = Lambda(lambda m, x: m.norm(m.layer(x)).sum(), layer=nn.Linear(4, 8), norm=nn.RMSNorm(8))
    return model, (torch.randn(6, 4),)


def test_sharded_optimizer_gathers_each_weight_and_slices_its_gradient():
    assert_expected_inline(
        changes("sharded_optimizer", linear(), mesh=DP, zero=1),
        """\
  forward:
+ f32[8, 4] = all_gather(_, axes=[dp], kept=True)
  backward:
+ f32[8@dp, 4] = slice(_, axes=[dp])""",
    )


def test_mixed_precision_casts_fp32_weights_and_gradients():
    assert_expected_inline(
        changes("mixed_precision", linear(), mesh=DP, precision="bf16"),
        """\
  forward:
+ bf16[8, 4] = mw.cast(_, dtype=bfloat16)
  backward:
+ f32[8, 4] partial(dp) = mw.cast(_, dtype=float32)
- bf16[8, 4] = all_reduce(_, axes=[dp])
+ f32[8, 4] = all_reduce(_, axes=[dp])""",
    )


def test_recompute_makes_a_blocks_activations_again():
    assert_expected_inline(
        changes("recompute", blocks(2), recompute="full", module="blocks.1"),
        """\
  forward:
  backward:
+ f32[B, 8] = mw.linear(_, _)
+ f32[B, 8] = silu(_)""",
    )


def test_simplify_turns_an_all_reduce_and_a_slice_into_a_reduce_scatter():
    assert_expected_inline(
        changes("simplify", linear(width=4096), mesh=DP, zero=1),
        """\
  forward:
  backward:
- f32[8192, 4096] = all_reduce(_, axes=[dp])
+ f32[8192@dp, 4096] = reduce_scatter(_, axes=[dp])
- f32[8192@dp, 4096] = slice(_, axes=[dp])""",
    )


def test_microbatches_sums_a_gradient_after_it_is_scattered():
    assert_expected_inline(
        changes("microbatches", linear(width=4096), mesh=FSDP, microbatches=2),
        """\
  forward:
  backward:
- f32[8192, 4096] partial(fsdp) = mw.over_microbatches(_, cause=mw.outer_sum)
+ f32[8192@fsdp, 4096] = mw.over_microbatches(_, cause=mw.outer_sum)""",
    )


def test_keep_gathered_lets_backward_read_forwards_weights():
    assert_expected_inline(
        changes("keep_gathered", blocks(2), mesh=FSDP, module="blocks.1"),
        """\
  forward:
  backward:
- f32[4, 8] = all_gather(_, axes=[fsdp])
- f32[8, 4] = all_gather(_, axes=[fsdp])""",
    )


def test_bucket_gathers_a_blocks_weights_together():
    assert_expected_inline(
        changes("bucket", blocks(2), mesh=FSDP, module="blocks.1", only="all_gather"),
        """\
  forward:
- f32[8, 4] = all_gather(_, axes=[fsdp])
+ f32[8, 4], f32[4, 8] = all_gather([_, _], axes=[fsdp])
- f32[4, 8] = all_gather(_, axes=[fsdp])
  backward:
- f32[4, 8] = all_gather(_, axes=[fsdp])
+ f32[4, 8], f32[8, 4] = all_gather([_, _], axes=[fsdp])
- f32[8, 4] = all_gather(_, axes=[fsdp])""",
    )


def test_overlap_waits_for_a_gradients_sum_last():
    assert_expected_inline(
        changes("overlap", blocks(1), mesh=DP, only="all_reduce|wait|outer_sum"),
        """\
  forward:
- f32[] = all_reduce(_, axes=[dp])
+ f32[] = all_reduce(_, axes=[dp], later=True)
+ f32[] = wait([_], held=[])
  backward:
- f32[4, 8] = all_reduce(_, axes=[dp])
+ f32[4, 8] = all_reduce(_, axes=[dp], later=True)
- f32[8, 4] = all_reduce(_, axes=[dp])
+ f32[8, 4] = all_reduce(_, axes=[dp], later=True)
+ f32[4, 8] = wait([_], held=[])
+ f32[8, 4] = wait([_], held=[])""",
    )


def test_fuse_loss_makes_the_heads_gradients_in_forward():
    assert_expected_inline(
        changes("fuse_loss", classifier(), only=r"mw\."),
        """\
  forward:
- f32[B, 9] = mw.linear(_, _)
- f32[B, 1] = mw.sum_exp(_, _)
+ f32[B, 1], f32[B, 1], f32[B, 1], f32[9, 4] = mw.projected_loss(_, _, _, _, wanted=[False, True,  ...
+ f32[B, 1] = mw.cast(_, dtype=float32)
+ f32[B, 1] = mw.cast(_, dtype=float32)
+ f32[B, 1] = mw.cast(_, dtype=float32)
  backward:
- f32[B, 9] = mw.softmax_loss_backward(_, _, _, _, _, start=0)
- f32[9, 4] = mw.outer_sum(_, _)""",
    )


def test_fuse_attention_asks_the_host_whether_a_mask_is_needed():
    assert_expected_inline(
        changes("fuse_attention", masked_attention()),
        """\
  forward:
+ i64[5], i32[B, 6] = mw.mask_form(_, rows=B, queries=5, keys=5)
- f32[B, 2, 5, 8], f32[B, 2, 5] = mw.attention(_, _, _, _, causal=False, scale=0.3535533905932738)
+ f32[B, 2, 5, 8], f32[B, 2, 5] = mw.attention_by_form(_, _, _, _, causal=False, scale=0.353553390 ...
  backward:
- f32[B, 2, 5, 8], f32[B, 2, 5, 8], f32[B, 2, 5, 8] = mw.attention_backward(_, _, _, _, _, _, _, c ...
+ f32[B, 2, 5, 8], f32[B, 2, 5, 8], f32[B, 2, 5, 8] = mw.attention_by_form_backward(_, _, _, _, _, ...""",
    )


def test_fuse_bias_puts_the_bias_into_the_matmul():
    assert_expected_inline(
        changes("fuse_bias", linear(bias=True)),
        """\
  forward:
- f32[B, 8] = mw.linear(_, _)
+ f32[B, 8] = mw.linear_with_bias(_, _, _)
- f32[B, 8] = add.Tensor(_, _)
  backward:""",
    )


def test_native_kernels_joins_the_steps_of_a_norm():
    assert_expected_inline(
        changes("native_kernels", normed(), only="rms"),
        """\
  forward:
- f32[B, 1] = mw.rms_norm_sum(_, dims=1)
- f32[B, 1] = mw.rms_norm_rstd(_, count=8, eps=1.1920928955078125e-07)
+ f32[B, 8], f32[B, 1] = mw.rms_norm(_, _, dims=1, eps=1.1920928955078125e-07)
- f32[B, 8] = mw.rms_normalize(_, _, _)
  backward:
- f32[B, 1], f32[8] = mw.rms_norm_sums_backward(_, _, _, _, dims=1, weight_grad=True)
+ f32[B, 8], f32[8] = mw.rms_norm_backward(_, _, _, _, dims=1, weight_grad=True)
- f32[B, 8] = mw.rms_norm_input_backward(_, _, _, _, _, count=8)""",
    )


def test_compile_marks_a_block_as_a_region_and_saves_less():
    assert_expected_inline(
        changes("compile", blocks(2), module="blocks.1"),
        """\
  forward:
- f32[B, 8] = mw.linear(_, _)
+ f32[B, 8] = mw.linear(_, _)  [region 1]
- f32[B, 8] = silu(_)
+ f32[B, 8] = silu(_)  [region 1]
- f32[B, 4] = mw.linear(_, _)
+ f32[B, 4] = mw.linear(_, _)  [region 1]
- f32[B, 4] = add.Tensor(_, _)
+ f32[B, 4] = add.Tensor(_, _)  [region 1]
  backward:
- f32[B, 8] = mw.matmul(_, _)
+ f32[B, 8] = mw.matmul(_, _)  [region 2]
+ f32[B, 8] = silu(_)  [region 2]
- f32[4, 8] = mw.outer_sum(_, _)
+ f32[4, 8] = mw.outer_sum(_, _)  [region 2]
- f32[B, 8] = silu_backward(_, _)
+ f32[B, 8] = silu_backward(_, _)  [region 2]
- f32[B, 4] = mw.matmul(_, _)
+ f32[B, 4] = mw.matmul(_, _)  [region 2]
- f32[8, 4] = mw.outer_sum(_, _)
+ f32[8, 4] = mw.outer_sum(_, _)  [region 2]
- f32[B, 4] = add.Tensor(_, _)
+ f32[B, 4] = add.Tensor(_, _)  [region 2]""",
    )
