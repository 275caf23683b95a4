project:
  type: website
  output-dir: _site
  render:
    - nbs/index.ipynb
    - nbs/*/*.ipynb
    - nbs/manual/*.qmd
  resources:
    - nbs/manual/small/*

# Pages show the outputs saved in the notebooks. `./run test` is what runs them.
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
      - section: 1. Stories
        contents: nbs/1_stories/*.ipynb
      - section: 2. The engine
        contents: nbs/2_engine/*.ipynb
      - section: 3. The method
        contents: nbs/3_method/*.ipynb
      - section: 4. Evaluation
        contents: nbs/4_evaluation/*.ipynb
      - section: 5. The experiment
        contents:
          - auto: nbs/5_experiment/*.ipynb
          - nbs/experiments/experiment.ipynb
      - section: Manual
        contents:
          - nbs/manual/results.qmd
          - nbs/manual/reproduces.qmd
          - nbs/manual/recommended.qmd
          - nbs/manual/search.qmd
          - nbs/manual/speed.qmd
          - nbs/manual/running.qmd
          - nbs/manual/settings.ipynb
          - nbs/manual/formats.qmd
          - nbs/manual/study.qmd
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
