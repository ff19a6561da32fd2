{#- A score, or a run of them, with the masks applied. `at` is the readers' arguments. #}
$ macro masked(score, at)
{%- if masks == 0 -%}
{{ score }}
{%- elif masks == 1 -%}
{{ score }} + load_mask({{ at }})
{%- else -%}
select({{ score }} + load_mask({{ at }}), load_mask({{ at }}), load_replaced({{ at }}))
{%- endif -%}
$ endmacro
