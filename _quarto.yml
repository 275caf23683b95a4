project:
  type: website
  output-dir: _site
  render:
    - nbs/index.ipynb
    - nbs/*/*.ipynb
    - nbs/manual/*.qmd
  resources:
    - nbs/manual/tables/*
    - nbs/manual/recipe/*
    - nbs/manual/pt/*
    - nbs/manual/checks/*
    - nbs/manual/online.json
    - nbs/manual/readings/*

# Pages show the outputs saved in the notebooks. `./run test -m slow` is what runs them.
execute:
  enabled: false

website:
  title: clseg
  search: true
  page-navigation: true
  sidebar:
    style: docked
    collapse-level: 1
    contents:
      - nbs/index.ipynb
      - section: Tutorials
        contents: nbs/tutorials/*.ipynb
      - section: 1. The paper
        contents: nbs/1_paper/*.ipynb
      - section: 2. Beyond it
        contents: nbs/2_beyond/*.ipynb
      - section: 3. Experiments
        contents:
          - auto: nbs/3_experiments/*.ipynb
          - nbs/experiments/experiment.ipynb
      - section: 4. Reports
        contents: nbs/4_reports/*.ipynb
      - section: 5. The engine
        contents: nbs/5_engine/*.ipynb
      - section: 6. Appendix
        contents: nbs/6_appendix/*.ipynb
      - section: Manual
        contents:
          - nbs/manual/results.ipynb
          - nbs/manual/recipe.ipynb
          - nbs/manual/writer.ipynb
          - nbs/manual/judge.ipynb
          - nbs/manual/own_task.ipynb
          - nbs/manual/compare.qmd
          - nbs/manual/running.qmd
          - nbs/manual/speed.qmd
          - nbs/manual/formats.qmd
          - nbs/manual/settings.ipynb
          - nbs/manual/api.ipynb
          - nbs/manual/contributing.qmd

format:
  html:
    theme: cosmo
    css: nbs/styles.css
    toc: false
    html-math-method: mathml
    grid:
      body-width: 1100px
      margin-width: 0px
