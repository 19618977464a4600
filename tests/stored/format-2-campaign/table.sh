#!/bin/sh
cut -d, -f5- "$ENSEMBLE_AFTER" > table.csv
