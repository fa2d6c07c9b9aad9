"""Hand-built reports that hold everything a renderer can be asked to draw."""

from losscheck.report import Chart, Divergence, Finding, Report, Series, Side, Table, Witness

AWKWARD = (
    "<script>document.title='ran'</script><img src=x.png> [bold red]rich[/] [/oops] "
    "\x1b[2J\x1b]0;title\x07 $\\frac$ $(id) `` | *stars* _low_ ![a](b.png) &amp; {{ 7*7 }} "
    "\u202e\x00 日本語 :smile:\n# heading\nPASS  forged"
)


def charts(text=""):
    sizes = [100.0, 1000.0, 10000.0]
    return [
        Chart(
            title=f"Expected against observed{text}",
            x_label=f"token{text}",
            y_label=f"probability{text}",
            x=[f"0{text}", "1", "2"],
            series=[
                Series(name=f"expected{text}", y=[0.5, 0.2, 0.3], style="bars"),
                Series(name="observed", y=[0.39, 0.31, 0.3], style="bars"),
            ],
        ),
        Chart(
            title="TV against sample size",
            x_label="samples",
            y_label="total variation",
            x=sizes,
            log_x=True,
            log_y=True,
            series=[
                Series(name="observed", y=[0.2, 0.12, 0.108]),
                Series(name="noise", y=[0.15, 0.05, 0.015], style="band"),
                Series(name="allowed", y=[1e-2] * 3, style="limit"),
            ],
        ),
    ]


def failure(scenario="plain", text=""):
    return Finding(
        check="distribution",
        scenario=scenario,
        verdict="fail",
        method="sample",
        message=f"In {scenario}, token 1 has probability 0.312; the target gives 0.204.{text}",
        cause=f"after a rejection the token is drawn from p{text}",
        witness=Witness(prompt=[0, 1], prefix=[2], token=1, expected=0.204, observed=0.312),
        replay=f"losscheck check my.py:decode --only 'distribution[{scenario}]' --seed 0{text}",
        details={f"samples{text}": 10000, "remark": text},
        charts=charts(text),
    )


def success(scenario="top_k", bound=0.01, check="distribution"):
    message = f"Total variation is below {bound}."
    return Finding(
        check=check, scenario=scenario, verdict="pass", message=message, details={"bound": bound}
    )


def divergence(text="", cause="rounding", prompt_index=0):
    return Divergence(
        prompt_index=prompt_index,
        index=7,
        baseline_token=504,
        candidate_token=3575,
        margin=0.031,
        side_at_fault="candidate" if cause == "fault" else None,
        cause=cause,
        prompt_text=f"Why is the sky blue?{text}",
        shared_text=f"Sunlight scatters off the air, and{text}",
        baseline=Side(name=f"plain{text}", token_text=f" blue{text}", rest_text=f" most.{text}"),
        candidate=Side(name="reference", token_text=" short", rest_text=" waves scatter most."),
        explanation=f"Rounding in bfloat16 moves this margin by up to 0.38.{text}",
        next_step=f"Run both in float32.{text}",
        tables=[
            Table(
                title=f"By dtype and shape{text}",
                columns=[f"dtype{text}", "shape", "margin"],
                rows=[[f"float32{text}", "prefill", "0.031"], ["bfloat16", "decode", "-0.062"]],
            )
        ],
        charts=charts(text)[1:],
    )


def report(*findings, **fields):
    fields = {"kind": "decoder", "subject": "my.py:decode"} | fields
    return Report(findings=list(findings), **fields)


def full_report(text=""):
    """With `text` in every string that a user or a server can influence."""
    return report(
        success(f"top_k{text}"),
        success("top_p", 0.04),
        failure(f"plain{text}", text),
        kind=f"decoder{text}",
        subject=f"my.py:decode{text}",
        divergences=[divergence(text)],
        untested=[f"min_p: the subject does not name it{text}"],
        notes=[f"The order of transformers fits.{text}"],
        options={"seed": 0, f"only{text}": [text]},
        environment={"losscheck": "0.1.0", f"server{text}": f"1.0{text}"},
    )
