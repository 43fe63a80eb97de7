"""The panel's style sheet. Colours come from Jupyter's theme, with fallbacks for an exported page."""

import re

_RULES = """
.ik-panel {
  --ik-text: var(--jp-ui-font-color1, #212121);
  --ik-quiet: var(--jp-ui-font-color2, #6b6b6b);
  --ik-line: var(--jp-border-color2, #e0e0e0);
  --ik-accent: var(--jp-brand-color1, #1976d2);
  box-sizing: border-box; max-width: 940px; padding: 12px 16px 10px; margin: 2px 0;
  border: 1px solid var(--ik-line); border-radius: 8px; overflow: hidden;
  color: var(--ik-text); background: var(--jp-layout-color0, transparent);
  font: 13px/1.4 var(--jp-ui-font-family, system-ui, sans-serif); font-variant-numeric: tabular-nums;
}
.ik-panel .widget-html { margin: 0; }
.ik-panel .widget-html > .widget-html-content { line-height: 1.4; min-width: 0; }
.ik-panel .ik-top { display: flex; flex-wrap: wrap; align-items: center; gap: 4px 10px; }
.ik-panel .ik-name { font-size: 15px; font-weight: 600; overflow-wrap: anywhere; }
.ik-panel .ik-state {
  padding: 1px 10px; border-radius: 10px; white-space: nowrap; font-size: 12px;
  border: 1px solid var(--ik-tone); background: color-mix(in srgb, var(--ik-tone) 14%, transparent);
}
.ik-panel .ik-state span { color: var(--ik-tone); margin-right: 5px; }
.ik-panel .ik-running { --ik-tone: var(--ik-accent); }
.ik-panel .ik-paused, .ik-panel .ik-stalled { --ik-tone: var(--jp-warn-color1, #f57c00); }
.ik-panel .ik-stopped { --ik-tone: #8a8a8a; }
.ik-panel .ik-finished { --ik-tone: var(--jp-success-color1, #388e3c); }
.ik-panel .ik-failed { --ik-tone: var(--jp-error-color1, #d32f2f); }
.ik-panel .ik-saved { margin-left: auto; }
.ik-panel .ik-quiet { color: var(--ik-quiet); }
.ik-panel .ik-bars { display: grid; grid-template-columns: auto 1fr auto; gap: 3px 10px; align-items: center; margin-top: 8px; }
.ik-panel .ik-track { height: 6px; border-radius: 3px; background: var(--ik-line); overflow: hidden; }
.ik-panel .ik-fill { height: 100%; border-radius: 3px; background: var(--ik-tone); }
.ik-panel .ik-open { background: repeating-linear-gradient(115deg, var(--ik-tone) 0 6px, transparent 6px 12px); opacity: .45; }
.ik-panel .ik-count { text-align: right; min-width: 5.5em; }
.ik-panel .ik-facts { display: flex; flex-wrap: wrap; gap: 2px 20px; margin-top: 8px; }
.ik-panel .ik-facts b, .ik-panel .ik-legend b { font-weight: 600; color: var(--ik-text); }
.ik-panel .ik-alert {
  margin-top: 8px; padding: 4px 10px; border-left: 3px solid var(--ik-tone); overflow-wrap: anywhere;
  background: color-mix(in srgb, var(--ik-tone) 10%, transparent);
}
.ik-panel .ik-buttons { margin: 10px 0 0; gap: 6px; overflow: visible; }
.ik-panel .ik-buttons button { margin: 0; padding: 0 12px; border-radius: 4px; }
.ik-panel .ik-buttons button:disabled { opacity: .4; }
.ik-panel .ik-buttons button:focus-visible { outline: 2px solid var(--ik-accent); outline-offset: 1px; }
.ik-panel .ik-charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(240px, 100%), 1fr)); gap: 12px 22px; margin-top: 14px; }
.ik-panel .ik-chart { display: flex; flex-direction: column; justify-content: space-between; min-width: 0; }
.ik-panel .ik-legend { display: flex; flex-wrap: wrap; gap: 0 14px; margin-bottom: 10px; font-size: 12px; color: var(--ik-quiet); overflow-wrap: anywhere; }
.ik-panel .ik-legend svg { display: inline; width: 16px; height: 8px; margin: 0 4px 0 0; overflow: visible; }
.ik-panel .ik-plot { position: relative; height: 112px; margin: 0 8px 20px 40px; font-size: 11px; color: var(--ik-quiet); }
.ik-panel .ik-plot svg { display: block; width: 100%; height: 100%; max-width: none; overflow: visible; }
.ik-panel path { fill: none; vector-effect: non-scaling-stroke; stroke-linejoin: round; }
.ik-panel .ik-plot span { position: absolute; white-space: nowrap; line-height: 1; }
.ik-panel .ik-y { right: calc(100% + 6px); transform: translateY(-50%); }
.ik-panel .ik-x { top: calc(100% + 8px); transform: translateX(-50%); }
.ik-panel .ik-mark { top: 100%; transform: translate(-50%, -60%); font-size: 8px; }
.ik-panel .ik-bad { color: var(--jp-error-color1, #d32f2f); font-weight: 600; }
.ik-panel .ik-foot { margin-top: 10px; padding-top: 8px; border-top: 1px solid var(--ik-line); font-size: 12px; gap: 2px 16px; }
.ik-panel .ik-foot b { font-weight: 400; }
"""

SHEET = "<style>" + re.sub(r"\s*\n\s*", "", _RULES) + "</style>"
